"""The journal in a SQLite file, for a service that has no Redis."""

from .journal import SqliteJournal

__all__ = ["SqliteJournal"]
