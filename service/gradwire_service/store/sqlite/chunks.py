"""The SQL for chunks. Each function runs inside a transaction.

A chunk that a snapshot has covered stays for a while as a spare, for a new chunk to overwrite.
Deleting it would read every page, and the next insertion would search the free list for each.
A spare has both `needed_by` and a past `expires`, so to release 0.1.0 it is an expired chunk.
"""

import time
from collections.abc import Sequence
from sqlite3 import Connection

from .. import stored
from ..journal import Chunk, ChunkMissing, SessionKey

_NAMED = "owner = ? AND id = ? AND name = ?"
_COLUMNS = "owner, id, name, size, expires, needed_by"
_SPARE = "expires <= ? AND needed_by NOT NULL"
_SPARES_TRIED = 8
SPARE_SECONDS: float = 60


def stage(db: Connection, key: SessionKey, chunks: Sequence[tuple[str, memoryview]]) -> bool:
    now, all_new = time.time(), True
    for name, data in chunks:
        db.execute(f"DELETE FROM chunks WHERE {_NAMED} AND expires <= ?", (*key, name, now))
        if db.execute(f"SELECT 1 FROM chunks WHERE {_NAMED}", (*key, name)).fetchone():
            all_new = False
            continue
        row = *key, name, data.nbytes, now + stored.STAGED_SECONDS
        if (serial := _take_spare(db, data.nbytes, now)) is None:
            added = db.execute(f"INSERT INTO chunks ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, NULL)", row)
            db.execute("INSERT INTO contents VALUES (?, ?)", (added.lastrowid, data))
        else:
            update = f"UPDATE chunks SET ({_COLUMNS}) = (?, ?, ?, ?, ?, NULL) WHERE serial = ?"
            db.execute(update, (*row, serial))
            with db.blobopen("contents", "data", serial) as blob:
                blob.write(data)
    return all_new


def renew(db: Connection, key: SessionKey, names: Sequence[str]) -> list[str]:
    now, gone = time.time(), []
    for name in names:
        renewed = db.execute(  # A committed chunk's `expires` stays NULL.
            f"UPDATE chunks SET expires = max(expires, ?) WHERE {_NAMED}"
            " AND (expires IS NULL OR expires > ?)",
            (now + stored.STAGED_SECONDS, *key, name, now),
        )
        if not renewed.rowcount:
            gone.append(name)
    return gone


def fetch(db: Connection, key: SessionKey, buffers: Sequence[tuple[str, memoryview]]) -> None:
    for name, buffer in buffers:
        serial = _find(db, key, name, len(buffer))
        with db.blobopen("contents", "data", serial, readonly=True) as blob:
            buffer[:] = blob.read()


def keep(db: Connection, key: SessionKey, chunks: Sequence[Chunk], number: int) -> None:
    """Commit chunks until a snapshot covers `number`."""
    if not chunks:
        return
    db.executemany(
        "UPDATE chunks SET expires = NULL, needed_by = max(ifnull(needed_by, 0), ?)"
        " WHERE serial = ?",
        [(number, _find(db, key, chunk.name, chunk.size)) for chunk in chunks],
    )


def retire_up_to(db: Connection, key: SessionKey, number: int) -> None:
    """Make spares of the chunks that nothing after `number` needs."""
    covered = "owner = ? AND id = ? AND needed_by <= ? AND expires IS NULL"
    db.execute(f"UPDATE chunks SET expires = ? WHERE {covered}", (time.time(), *key, number))


def drop_committed(db: Connection, key: SessionKey) -> None:
    """With the session's spares."""
    db.execute("DELETE FROM chunks WHERE owner = ? AND id = ? AND needed_by NOT NULL", key)


def spare_bytes(db: Connection) -> int:
    query = f"SELECT total(size) FROM chunks WHERE {_SPARE}"
    return int(db.execute(query, (time.time(),)).fetchone()[0])


def drop_spares(db: Connection, nbytes: int) -> None:
    """Free the pages of spares, up to this many bytes or just past."""
    query = f"SELECT serial, size FROM chunks WHERE {_SPARE} LIMIT 1"
    while nbytes > 0 and (spare := db.execute(query, (time.time(),)).fetchone()):
        db.execute("DELETE FROM chunks WHERE serial = ?", spare[:1])
        nbytes -= spare[1]


def discard(db: Connection, key: SessionKey, names: Sequence[str]) -> None:
    staged = f"DELETE FROM chunks WHERE {_NAMED} AND needed_by IS NULL"
    db.executemany(staged, [(*key, name) for name in names])


def sweep(db: Connection, limit: int) -> int:
    now, unwanted = time.time(), "expires <= ? AND (needed_by IS NULL OR expires <= ?)"
    delete = (
        f"DELETE FROM chunks WHERE serial IN (SELECT serial FROM chunks WHERE {unwanted} LIMIT ?)"
    )
    return db.execute(delete, (now, now - SPARE_SECONDS, limit)).rowcount


def _take_spare(db: Connection, size: int, now: float) -> int | None:
    """A spare of this very size. Failing that, others are deleted, so the file need not grow."""
    query = f"SELECT size, serial FROM chunks WHERE {_SPARE} LIMIT {_SPARES_TRIED}"
    serial_of: dict[int, int] = dict(reversed(db.execute(query, (now,)).fetchall()))
    if serial_of and size not in serial_of:
        drop_spares(db, size)
    return serial_of.get(size)


def _find(db: Connection, key: SessionKey, name: str, size: int) -> int:
    row = db.execute(
        f"SELECT serial FROM chunks JOIN contents USING (serial) WHERE {_NAMED} AND size = ?"
        " AND (expires IS NULL OR expires > ?)",
        (*key, name, size, time.time()),
    ).fetchone()
    if row is None:
        raise ChunkMissing(name)
    return int(row[0])
