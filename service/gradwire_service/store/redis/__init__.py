"""The Redis store. Start at `journal.py`; each command passes client, node and redis_socket."""
