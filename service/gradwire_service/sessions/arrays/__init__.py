"""Gradients, deltas and parameters as flat arrays, and the arithmetic on them."""
