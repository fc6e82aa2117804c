"""Demonstrations and their files."""
