"""Comparing agents over envs and seeds."""
