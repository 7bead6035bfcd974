"""Promises and claims, in two tables beside the sessions."""

import time
from sqlite3 import Connection

from .. import stored
from ..accounts import Accounts, Entry, Fullness, Promise, Space
from ..journal import SessionKey
from . import chunks, schema
from .charges import SqliteCharges
from .database import Database
from .disk import Disk, used_and_freed_bytes

_MARGIN_BYTES = 4 << 20
"""For the tables' own pages, and for small records that are not yet measured."""


class SqliteAccounts(Accounts):
    def __init__(self, writer: Database, reader: Database, disk: Disk) -> None:
        self._writer, self._reader, self._disk = writer, reader, disk
        self._has_tables = False
        self.charges = SqliteCharges(writer, reader)

    async def fullness(self) -> Fullness:
        return await self._reader.run(self._fullness)

    def node_of(self, key: SessionKey) -> object:
        return None

    async def space(self, key: SessionKey) -> Space:
        if not self._has_tables:
            await self._writer.run(schema.prepare_accounts)
            self._has_tables = True
        return await self._reader.run(self._space)

    async def promise(self, key: SessionKey, promise: Promise) -> None:
        insert = (
            "INSERT OR REPLACE INTO promises"
            " SELECT owner, id, ?, ?, ?, ?, ? FROM sessions WHERE owner = ? AND id = ?"
        )
        await self._writer.run(_change, insert, promise.owed, *promise, *key, durable=False)

    async def claim(self, key: SessionKey, name: str, nbytes: int) -> None:
        insert = (
            "INSERT INTO claims VALUES (?, ?, ?)"
            " ON CONFLICT (name) DO UPDATE SET size = excluded.size, expires = excluded.expires"
        )
        expires = time.time() + stored.CLAIM_SECONDS
        await self._writer.run(_change, insert, name, nbytes, expires, durable=False)

    async def release(self, name: str) -> None:
        delete = "DELETE FROM claims WHERE name = ? OR expires <= ?"
        await self._writer.run(_change, delete, name, time.time(), durable=False)

    async def entries(self, after: SessionKey | None, limit: int) -> list[Entry]:
        return await self._reader.run(_entries, after or SessionKey("", ""), limit)

    async def size(self, key: SessionKey) -> int:
        return await self._reader.run(_size, key)

    def _fullness(self, db: Connection) -> Fullness:
        used = used_and_freed_bytes(db)[0] - chunks.spare_bytes(db)
        return Fullness(used, used + self._disk.room(db))

    def _space(self, db: Connection) -> Space:
        totals = "SELECT ifnull(sum(owed), 0), ifnull(max(snapshot), 0), count(*) FROM promises"
        owed, largest, promised = db.execute(totals).fetchone()
        (count,) = db.execute("SELECT count(*) FROM sessions").fetchone()
        live = "SELECT name, size FROM claims WHERE expires > ? ORDER BY rowid"
        claims = dict(db.execute(live, (time.time(),)).fetchall())
        return Space(self._disk.room(db), _MARGIN_BYTES, owed, largest, claims, count - promised)


def _change(db: Connection, statement: str, *values: object) -> None:
    db.execute(statement, values)


def _entries(db: Connection, after: SessionKey, limit: int) -> list[Entry]:
    rows = db.execute(
        "SELECT s.owner, s.id, r.commit_id, s.number - s.base, snapshot, journal, stored, based_on"
        " FROM sessions s LEFT JOIN promises USING (owner, id)"
        " LEFT JOIN records r ON (r.owner, r.id, r.number) = (s.owner, s.id, s.base)"
        " WHERE (s.owner, s.id) > (?, ?) ORDER BY s.owner, s.id LIMIT ?",
        (*after, limit),
    )
    return [
        Entry(SessionKey(owner, id), Promise(*promise) if promise[-1] else None, commit, records)
        for owner, id, commit, records, *promise in rows
    ]


def _size(db: Connection, key: SessionKey) -> int:
    records = "SELECT total(length(data)) FROM records WHERE owner = ? AND id = ?"
    chunks = "SELECT total(size) FROM chunks WHERE owner = ? AND id = ? AND expires IS NULL"
    return int(db.execute(f"SELECT ({records}) + ({chunks})", (*key, *key)).fetchone()[0])
