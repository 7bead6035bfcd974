"""Machine code for the rules. numba runs in a child process; the service loads what it made."""
