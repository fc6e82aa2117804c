"""The mathematics: pure functions on arrays. Nothing here knows of SB3 or of a network."""
