"""The SQLite store, for a service that has no Redis. Start at `journal.py`."""
