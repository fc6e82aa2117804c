"""Runs a user's torch module as a differentiable function on NumPy arrays.

Algorithms state each loss once, as its gradient in the network's outputs. A `Network` carries that gradient to the
weights: in NumPy for a module that `derive` recognises, and through autograd for any other.
"""
