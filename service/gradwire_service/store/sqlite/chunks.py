"""The SQL for chunks. Each function runs inside a transaction."""

import time
from collections.abc import Sequence
from sqlite3 import Connection

from .. import stored
from ..journal import Chunk, ChunkMissing, SessionKey

_NAMED = "owner = ? AND id = ? AND name = ?"


def stage(db: Connection, key: SessionKey, chunks: Sequence[tuple[str, memoryview]]) -> bool:
    now, all_new = time.time(), True
    for name, data in chunks:
        db.execute(f"DELETE FROM chunks WHERE {_NAMED} AND expires <= ?", (*key, name, now))
        added = db.execute(
            "INSERT OR IGNORE INTO chunks (owner, id, name, size, expires) VALUES (?, ?, ?, ?, ?)",
            (*key, name, data.nbytes, now + stored.STAGED_SECONDS),
        )
        if added.rowcount:
            db.execute("INSERT INTO contents VALUES (?, ?)", (added.lastrowid, data))
        else:
            all_new = False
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
    db.executemany(
        "UPDATE chunks SET expires = NULL, needed_by = max(ifnull(needed_by, 0), ?)"
        " WHERE serial = ?",
        [(number, _find(db, key, chunk.name, chunk.size)) for chunk in chunks],
    )


def drop_up_to(db: Connection, key: SessionKey, number: float) -> None:
    db.execute("DELETE FROM chunks WHERE owner = ? AND id = ? AND needed_by <= ?", (*key, number))


def discard(db: Connection, key: SessionKey, names: Sequence[str]) -> None:
    staged = f"DELETE FROM chunks WHERE {_NAMED} AND needed_by IS NULL"
    db.executemany(staged, [(*key, name) for name in names])


def sweep(db: Connection, limit: int) -> int:
    expired = "SELECT serial FROM chunks WHERE expires <= ? LIMIT ?"
    delete = f"DELETE FROM chunks WHERE serial IN ({expired})"
    return db.execute(delete, (time.time(), limit)).rowcount


def _find(db: Connection, key: SessionKey, name: str, size: int) -> int:
    row = db.execute(
        f"SELECT serial FROM chunks JOIN contents USING (serial) WHERE {_NAMED} AND size = ?"
        " AND (expires IS NULL OR expires > ?)",
        (*key, name, size, time.time()),
    ).fetchone()
    if row is None:
        raise ChunkMissing(name)
    return int(row[0])
