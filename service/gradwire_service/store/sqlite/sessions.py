"""The SQL for sessions and their records. Each function runs inside a transaction."""

import time
from collections.abc import Iterator
from contextlib import closing
from sqlite3 import Connection
from typing import NamedTuple

from .. import stored
from ..journal import SLICES, Latest, Listing, Record, SessionKey, Tail
from . import chunks

_KEY = "owner = ? AND id = ?"
_LIVE = "(expires IS NULL OR expires > ?)"


class _Head(NamedTuple):
    number: int
    commit: str
    base: int
    """The snapshot's number."""


def create(db: Connection, key: SessionKey, snapshot: Record, listing: Listing) -> bool:
    if _head(db, key):
        return _has(db, key, snapshot)
    delete(db, key)  # An expired one may be in the way.
    _put_snapshot(db, key, snapshot)
    head = snapshot.number, snapshot.commit, snapshot.number
    db.execute(
        "INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?)", (*key, *head, *_listed(listing))
    )
    return True


def append(db: Connection, key: SessionKey, record: Record, listing: Listing) -> bool:
    head = _head(db, key)
    if head is None or head.commit != record.parent:
        return head is not None and _has(db, key, record)
    chunks.keep(db, key, record.chunks, record.number)
    _put(db, key, record)
    db.execute(
        f"UPDATE sessions SET number = ?, head = ?, summary = ?, expires = ? WHERE {_KEY}",
        (record.number, record.commit, *_listed(listing), *key),
    )
    return True


def read(db: Connection, key: SessionKey, after: int | None) -> Tail | None:
    head = _head(db, key)
    if head is None:
        return None
    position = after if after is not None and head.base <= after <= head.number else None
    found = list(_records_after(db, key, head.base if position is None else position))
    if position is None:
        found.insert(0, _data(db, key, head.base))
    return stored.decode_tail(key, (head.number, head.commit), head.base, position, found)


def head_commit(db: Connection, key: SessionKey) -> str | None:
    head = _head(db, key)
    return head.commit if head else None


def latest(db: Connection, key: SessionKey) -> Latest | None:
    query = f"SELECT number, head, summary FROM sessions WHERE {_KEY} AND {_LIVE}"
    row = db.execute(query, (*key, time.time())).fetchone()
    return Latest(*row) if row else None


def compact(db: Connection, key: SessionKey, snapshot: Record) -> bool:
    head = _head(db, key)
    if head is None or not _has(db, key, snapshot):
        return False
    if snapshot.number == head.base:  # A resend, or another process took this snapshot first.
        return _data(db, key, head.base) == stored.encode(snapshot)
    db.execute(f"DELETE FROM records WHERE {_KEY} AND number <= ?", (*key, snapshot.number))
    _put_snapshot(db, key, snapshot)
    chunks.retire_up_to(db, key, snapshot.number)
    db.execute(f"UPDATE sessions SET base = ? WHERE {_KEY}", (snapshot.number, *key))
    return True


def delete(
    db: Connection, key: SessionKey, wanted: str | None = None, number: int | None = None
) -> bool:
    head = head_commit(db, key)
    if wanted not in (None, head) and (number is None or _commit_at(db, key, number) != wanted):
        return False
    db.execute(f"DELETE FROM sessions WHERE {_KEY}", key)
    db.execute(f"DELETE FROM records WHERE {_KEY}", key)
    chunks.drop_committed(db, key)
    return head is not None


def summaries(db: Connection, owner: str, after: str, limit: int) -> list[tuple[str, bytes]]:
    return db.execute(
        f"SELECT id, summary FROM sessions WHERE owner = ? AND id > ? AND {_LIVE}"
        " ORDER BY id LIMIT ?",
        (owner, after, time.time(), limit),
    ).fetchall()


def owners(db: Connection) -> list[str]:
    query = "SELECT DISTINCT owner FROM sessions WHERE owner != ? ORDER BY owner"
    return [owner for (owner,) in db.execute(query, (SLICES,))]


def count(db: Connection) -> int:
    expired = "SELECT count(*) FROM sessions WHERE expires <= ?"
    slices = "SELECT count(*) FROM sessions WHERE owner = ?"
    query = f"SELECT (SELECT count(*) FROM sessions) - ({expired}) - ({slices})"
    return int(db.execute(query, (time.time(), SLICES)).fetchone()[0])


def sweep(db: Connection, limit: int) -> int:
    query = "SELECT owner, id FROM sessions WHERE expires <= ? LIMIT ?"
    expired = db.execute(query, (time.time(), limit)).fetchall()
    for key in expired:
        delete(db, SessionKey(*key))
    return len(expired)


def _head(db: Connection, key: SessionKey) -> _Head | None:
    query = f"SELECT number, head, base FROM sessions WHERE {_KEY} AND {_LIVE}"
    row = db.execute(query, (*key, time.time())).fetchone()
    return _Head(*row) if row else None


def _has(db: Connection, key: SessionKey, record: Record) -> bool:
    return _commit_at(db, key, record.number) == record.commit


def _commit_at(db: Connection, key: SessionKey, number: int) -> str | None:
    query = f"SELECT commit_id FROM records WHERE {_KEY} AND number = ?"
    row = db.execute(query, (*key, number)).fetchone()
    return row[0] if row else None


def _data(db: Connection, key: SessionKey, number: int) -> bytes:
    query = f"SELECT data FROM records WHERE {_KEY} AND number = ?"
    row = db.execute(query, (*key, number)).fetchone()
    if row is None:
        raise stored.lost_record(key)
    return bytes(row[0])


def _records_after(db: Connection, key: SessionKey, number: int) -> Iterator[bytes]:
    budget = stored.READ_BYTES
    query = f"SELECT data FROM records WHERE {_KEY} AND number > ? ORDER BY number"
    with closing(db.execute(query, (*key, number))) as rows:
        for (data,) in rows:
            yield data
            if (budget := budget - len(data)) <= 0:
                return


def _put(db: Connection, key: SessionKey, record: Record) -> None:
    row = *key, record.number, record.commit, stored.encode(record)
    db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", row)


def _put_snapshot(db: Connection, key: SessionKey, snapshot: Record) -> None:
    """Its chunks are kept for number + 1, so that only a later snapshot drops them."""
    chunks.keep(db, key, snapshot.chunks, snapshot.number + 1)
    _put(db, key, snapshot)


def _listed(listing: Listing) -> tuple[bytes, float | None]:
    ttl = listing.ttl_seconds
    return listing.summary, None if ttl is None else time.time() + ttl
