"""Policy-gradient agents, one file an algorithm."""
