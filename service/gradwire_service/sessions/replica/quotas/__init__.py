"""Keeps each name's sessions within its quotas for the store. `keeper.py` has the rules."""
