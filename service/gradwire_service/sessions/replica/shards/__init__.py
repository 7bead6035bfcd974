"""The I/O of sharded sessions.

Each slice has a journal of its own, like a session's. An event is first proposed there, with the
slice's arrays, and counts only once the session's own journal has it too. That one append commits
it on every slice.
"""
