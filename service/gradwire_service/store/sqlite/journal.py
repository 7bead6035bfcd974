"""One thread writes and another reads, each operation as one transaction."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from .. import stored
from ..journal import Chunk, Journal, Listing, Record, SessionKey, Tail
from . import chunks as chunk_table
from . import schema, sessions
from .database import PAGE_BYTES, Database, disk_full
from .wakeups import Wakeups

SPARE_BYTES = 128 << 20
"""Left free on the disk, since even a deletion needs room in SQLite's log."""

_BATCH_CHUNKS = 4
_SWEEP_BATCH = 16


class SqliteJournal(Journal):
    def __init__(self, folder: Path) -> None:
        self._path = folder.expanduser().absolute() / "gradwire.sqlite3"
        self._writer = Database(self._path, writes=True)
        self._reader = Database(self._path, writes=False)
        self._wakeups = Wakeups(self._path.parent)
        self.description = f"SQLite at {self._path}"

    async def open(self, on_wake: Callable[[SessionKey | None], None]) -> None:
        try:
            await self._writer.run(schema.prepare)
        except BaseException:
            await self.close()
            raise
        self._wakeups.start(on_wake)

    async def close(self) -> None:
        self._wakeups.stop()
        await self._reader.close()
        await self._writer.close()

    async def ping(self) -> None:
        await self._reader.run(lambda db: None)

    async def create(self, key: SessionKey, snapshot: Record, listing: Listing) -> bool:
        return await self._writer.run(self._if_room(sessions.create), key, snapshot, listing)

    async def append(self, key: SessionKey, record: Record, listing: Listing, wake: bool) -> bool:
        try:
            return await self._writer.run(self._if_room(sessions.append), key, record, listing)
        finally:  # Even a cancelled call may have committed.
            if wake:
                self._wakeups.tell(key)

    async def read(self, key: SessionKey, after: int | None) -> Tail | None:
        return await self._reader.run(sessions.read, key, after)

    async def compact(self, key: SessionKey, snapshot: Record) -> bool:
        return await self._writer.run(sessions.compact, key, snapshot)

    async def delete(self, key: SessionKey) -> bool:
        try:
            return await self._writer.run(sessions.delete, key)
        finally:
            self._wakeups.tell(key)

    async def stage(
        self, key: SessionKey, chunks: Sequence[tuple[str, memoryview]], *, overdraw: bool = False
    ) -> bool:
        work = chunk_table.stage if overdraw else self._if_room(chunk_table.stage)
        new = [await self._writer.run(work, key, part, durable=False) for part in _batches(chunks)]
        return all(new)

    async def discard(self, key: SessionKey, names: Sequence[str]) -> None:
        await self._writer.run(chunk_table.discard, key, names)

    async def fetch(self, key: SessionKey, chunks: Sequence[Chunk], into: memoryview) -> None:
        for batch in _batches(list(stored.places(chunks, into))):
            await self._reader.run(chunk_table.fetch, key, batch)

    async def summaries(self, owner: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        return await self._reader.run(sessions.summaries, owner, after, limit)

    async def count(self) -> int:
        return await self._reader.run(sessions.count)

    async def room(self, key: SessionKey) -> int | None:
        return await self._reader.run(self._room)

    async def sweep(self) -> None:
        for sweep in (sessions.sweep, chunk_table.sweep):
            while await self._writer.run(sweep, _SWEEP_BATCH) == _SWEEP_BATCH:
                pass

    def _if_room(self, work: Callable[..., bool]) -> Callable[..., bool]:
        def checked(db: Connection, *arguments: Any) -> bool:
            if not self._room(db):
                raise disk_full(self._path)
            return work(db, *arguments)

        return checked

    def _room(self, db: Connection) -> int:
        """Pages that were freed are used again before the file grows."""
        reusable: int = db.execute("PRAGMA freelist_count").fetchone()[0] * PAGE_BYTES
        return max(0, shutil.disk_usage(self._path).free + reusable - SPARE_BYTES)


def _batches(
    chunks: Sequence[tuple[str, memoryview]],
) -> Iterator[Sequence[tuple[str, memoryview]]]:
    """A few chunks to a transaction, so that other sessions get their turns in between."""
    for start in range(0, len(chunks), _BATCH_CHUNKS):
        yield chunks[start : start + _BATCH_CHUNKS]
