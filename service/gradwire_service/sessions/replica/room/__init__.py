"""Keeps a store that has a cap from filling up. `space.py` has the rules."""
