"""Where sessions are kept: one interface, `Journal`, over Redis or SQLite."""

from pathlib import Path

from .accounts import Accounts, Entry, Promise, Space
from .journal import (
    CHUNK_BYTES,
    INLINE_BYTES,
    Chunk,
    ChunkMissing,
    Journal,
    Listing,
    Record,
    SessionKey,
    Tail,
    Traffic,
)
from .redis.journal import RedisJournal
from .sqlite.journal import SqliteJournal

__all__ = [
    "CHUNK_BYTES",
    "INLINE_BYTES",
    "Accounts",
    "Chunk",
    "ChunkMissing",
    "Entry",
    "Journal",
    "Listing",
    "Promise",
    "Record",
    "SessionKey",
    "Space",
    "Tail",
    "Traffic",
    "journal_at",
]


def journal_at(redis_url: str | None, data_dir: Path) -> Journal:
    """The Redis that the URL names or, without one, SQLite in the folder. Not yet opened."""
    return RedisJournal(redis_url) if redis_url else SqliteJournal(data_dir)
