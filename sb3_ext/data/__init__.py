"""Demonstrations: recording them, and one reader for each format. Nothing here imports an agent."""
