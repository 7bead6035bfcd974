"""Where sessions are kept: one interface, `Journal`, over Redis or SQLite."""

from pathlib import Path

from .accounts import Accounts, Entry, Fullness, Promise, Space
from .charges import Charge, Charges, Usage, Verdict
from .journal import (
    CHUNK_BYTES,
    INLINE_BYTES,
    SLICES,
    Chunk,
    ChunkMissing,
    Journal,
    Latest,
    Listing,
    Record,
    SessionKey,
    Tail,
    Traffic,
)
from .mail import EVERYONE, Mail
from .redis.journal import RedisJournal
from .slice_keys import SliceName, name_of, slice_key, slice_prefix
from .sqlite.journal import SqliteJournal

__all__ = [
    "CHUNK_BYTES",
    "EVERYONE",
    "INLINE_BYTES",
    "SLICES",
    "Accounts",
    "Charge",
    "Charges",
    "Chunk",
    "ChunkMissing",
    "Entry",
    "Fullness",
    "Journal",
    "Latest",
    "Listing",
    "Mail",
    "Promise",
    "Record",
    "SessionKey",
    "SliceName",
    "Space",
    "Tail",
    "Traffic",
    "Usage",
    "Verdict",
    "journal_at",
    "name_of",
    "slice_key",
    "slice_prefix",
]


def journal_at(redis_url: str | None, data_dir: Path) -> Journal:
    """The Redis that the URL names or, without one, SQLite in the folder. Not yet opened."""
    return RedisJournal(redis_url) if redis_url else SqliteJournal(data_dir)
