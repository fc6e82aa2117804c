"""The DQN family: one update loop, and one file for each algorithm built on it."""
