"""The searches, one in each file."""
