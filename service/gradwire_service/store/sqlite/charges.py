"""Charges and holds, in two tables beside the sessions."""

import time
from collections.abc import Sequence
from sqlite3 import Connection

from .. import stored
from ..charges import Charge, Charges, Usage, Verdict
from ..journal import SessionKey
from .database import Database

# They are made at first use, so that a full store still opens. Release 0.1.0 ignores them.
_TABLES = (
    """CREATE TABLE IF NOT EXISTS charges (
        owner TEXT, id TEXT, size INTEGER NOT NULL, number INTEGER NOT NULL, based_on TEXT NOT NULL,
        PRIMARY KEY (owner, id), FOREIGN KEY (owner, id) REFERENCES sessions ON DELETE CASCADE
    ) WITHOUT ROWID""",
    """CREATE TABLE IF NOT EXISTS holds (
        token TEXT PRIMARY KEY, owner TEXT NOT NULL, id TEXT NOT NULL,
        size INTEGER NOT NULL, expires REAL NOT NULL
    )""",
)
_LIVE = "owner = :owner AND (expires IS NULL OR expires > :now)"
_CHARGED = f"SELECT id, size FROM sessions LEFT JOIN charges USING (owner, id) WHERE {_LIVE}"
_HELD = f"SELECT id, size FROM holds WHERE {_LIVE}"
_COUNTED = f"SELECT id, max(size) AS size FROM ({_CHARGED} UNION ALL {_HELD})"


class SqliteCharges(Charges):
    def __init__(self, writer: Database, reader: Database) -> None:
        self._writer, self._reader = writer, reader

    async def usage(self, owner: str) -> Usage:
        return await self._reader.run(_usage, owner)

    async def hold(
        self,
        key: SessionKey,
        token: str,
        nbytes: int,
        most_sessions: int | None = None,
        most_bytes: int | None = None,
    ) -> Verdict:
        arguments = key, token, nbytes, most_sessions, most_bytes
        return await self._writer.run(_hold, *arguments, durable=False)

    async def release(self, token: str) -> None:
        await self._writer.run(_release, token, durable=False)

    async def put(self, key: SessionKey, charge: Charge, up_to: int) -> None:
        await self._writer.run(_put, key, charge, up_to, durable=False)

    async def read(self, keys: Sequence[SessionKey]) -> list[Charge | None]:
        return await self._reader.run(_read, keys)

    async def prune(self, owner: str) -> None:
        """The foreign key has done it."""


def _prepare(db: Connection) -> None:
    for statement in _TABLES:
        db.execute(statement)


def _is_prepared(db: Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'holds'").fetchone())


def _usage(db: Connection, owner: str) -> Usage:
    totals = "SELECT count(*), ifnull(sum(size), 0), count(*) - count(size)"
    rows = f"{_COUNTED} GROUP BY id"
    if not _is_prepared(db):
        rows = f"SELECT NULL AS size FROM sessions WHERE {_LIVE}"
    values = {"owner": owner, "now": time.time()}
    return Usage(*db.execute(f"{totals} FROM ({rows})", values).fetchone())


def _hold(
    db: Connection,
    key: SessionKey,
    token: str,
    nbytes: int,
    most_sessions: int | None,
    most_bytes: int | None,
) -> Verdict:
    _prepare(db)
    before, now = _usage(db, key.owner), time.time()
    query = f"{_COUNTED} WHERE id = :id GROUP BY id"
    own = db.execute(query, {**key._asdict(), "now": now}).fetchone()
    more_sessions, more_bytes = (0, max(0, nbytes - (own[1] or 0))) if own else (1, nbytes)
    is_granted = _fits(before.sessions, more_sessions, most_sessions)
    is_granted &= _fits(before.nbytes, more_bytes, most_bytes)
    if is_granted:
        row = token, *key, nbytes, now + stored.CLAIM_SECONDS
        db.execute("INSERT OR REPLACE INTO holds VALUES (?, ?, ?, ?, ?)", row)
    return Verdict(is_granted, before, more_sessions, more_bytes)


def _fits(total: int, more: int, most: int | None) -> bool:
    return not more or most is None or total + more <= most


def _release(db: Connection, token: str) -> None:
    if _is_prepared(db):
        db.execute("DELETE FROM holds WHERE token = ? OR expires <= ?", (token, time.time()))


def _put(db: Connection, key: SessionKey, charge: Charge, up_to: int) -> None:
    _prepare(db)
    db.execute(
        "INSERT INTO charges SELECT owner, id, ?, ?, ? FROM sessions WHERE owner = ? AND id = ?"
        " ON CONFLICT DO UPDATE"
        " SET size = excluded.size, number = excluded.number, based_on = excluded.based_on"
        " WHERE charges.number <= ?",
        (*charge, *key, up_to),
    )


def _read(db: Connection, keys: Sequence[SessionKey]) -> list[Charge | None]:
    if not _is_prepared(db):
        return [None] * len(keys)
    query = "SELECT size, number, based_on FROM charges WHERE owner = ? AND id = ?"
    rows = [db.execute(query, key).fetchone() for key in keys]
    return [Charge(*row) if row else None for row in rows]
