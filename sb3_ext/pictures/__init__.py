"""Plots and animations of what an agent has learned, and the viewer."""
