"""What callers and operators can set, as people really write it."""
