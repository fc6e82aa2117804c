"""Textbook gridworlds and finite MDPs for Gymnasium."""
