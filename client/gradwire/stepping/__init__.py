"""A step, from the caller's gradient arrays to its updated parameters."""
