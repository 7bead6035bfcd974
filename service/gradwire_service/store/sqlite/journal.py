"""The journal in a SQLite file."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from .. import stored
from ..journal import Chunk, Journal, Latest, Listing, Record, SessionKey, Tail, Traffic
from ..mail import Mail
from . import accounts, rescue, schema, sessions, traffic
from . import chunks as chunk_table
from .database import Database, disk_full
from .disk import LOG_BYTES, Disk
from .wakeups import Wakeups

_BATCH_CHUNKS = 4
_SWEEP_BATCH = 16


class SqliteJournal(Journal):
    """One thread writes and another reads, each operation within one transaction."""

    models_per_snapshot = 20  # Disk is cheaper than memory, and slower to take a snapshot.

    def __init__(self, folder: Path) -> None:
        self._path = folder.expanduser().absolute() / "gradwire.sqlite3"
        self._writer = Database(self._path, writes=True)
        self._reader = Database(self._path, writes=False)
        self._disk = Disk(self._path)
        self.accounts = accounts.SqliteAccounts(self._writer, self._reader, self._disk)
        self._wakeups = Wakeups(self._path.parent)
        self.mail = Mail()
        self.description = f"SQLite at {self._path}"

    async def open(self, on_wake: Callable[[SessionKey | None], None]) -> None:
        try:
            if self._disk.is_full() and self._path.exists():
                self._disk.release_reserve()
                await asyncio.to_thread(rescue.lengthen_log, self._path)
            await self._writer.run(schema.prepare)
            await asyncio.to_thread(self._disk.keep_reserve)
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
        return await self._writer.run(self._if_room, sessions.create, key, snapshot, listing)

    async def append(self, key: SessionKey, record: Record, listing: Listing, wake: bool) -> bool:
        try:
            return await self._writer.run(self._if_room, sessions.append, key, record, listing)
        finally:  # Even a cancelled call may have committed.
            if wake:
                self._wakeups.notify(key)

    async def read(self, key: SessionKey, after: int | None) -> Tail | None:
        return await self._reader.run(sessions.read, key, after)

    async def head(self, key: SessionKey) -> str | None:
        return await self._reader.run(sessions.head_commit, key)

    async def latest(self, key: SessionKey) -> Latest | None:
        return await self._reader.run(sessions.latest, key)

    async def compact(self, key: SessionKey, snapshot: Record) -> bool:
        return await self._writer.run(sessions.compact, key, snapshot)

    async def delete(
        self, key: SessionKey, head: str | None = None, number: int | None = None
    ) -> bool:
        try:
            return await self._writer.run(sessions.delete, key, head, number)
        finally:
            self._wakeups.notify(key)

    async def stage(self, key: SessionKey, chunks: Sequence[tuple[str, memoryview]]) -> bool:
        all_new = True
        for batch in _batches(chunks):
            nbytes = sum(data.nbytes for _, data in batch)
            all_new &= await self._writer.run(
                self._if_room, chunk_table.stage, key, batch, durable=False, nbytes=nbytes
            )
        return all_new

    async def renew(self, key: SessionKey, names: Sequence[str]) -> list[str]:
        return await self._writer.run(chunk_table.renew, key, names, durable=False)

    async def discard(self, key: SessionKey, names: Sequence[str]) -> None:
        await self._writer.run(chunk_table.discard, key, names)

    async def fetch(self, key: SessionKey, chunks: Sequence[Chunk], into: memoryview) -> None:
        for batch in _batches(stored.chunk_buffers(chunks, into)):
            await self._reader.run(chunk_table.fetch, key, batch)

    async def add_traffic(self, key: SessionKey, epoch: str, token: str, more: Traffic) -> None:
        await self._writer.run(traffic.add, key, epoch, more, durable=False)

    async def traffic(self, key: SessionKey, epoch: str) -> Traffic:
        return await self._reader.run(traffic.read, key, epoch)

    async def summaries(self, owner: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        return await self._reader.run(sessions.summaries, owner, after, limit)

    async def owners(self) -> list[str]:
        return await self._reader.run(sessions.owners)

    async def count(self) -> int:
        return await self._reader.run(sessions.count)

    async def sweep(self) -> None:
        for sweep in (sessions.sweep, chunk_table.sweep):
            while await self._writer.run(sweep, _SWEEP_BATCH) == _SWEEP_BATCH:
                pass
        if not await asyncio.to_thread(self._disk.keep_reserve):
            await self._writer.shrink_if_empty()
        await self._writer.copy_log_if_idle()

    def _if_room(self, db: Connection, work: Callable[..., bool], *arguments: Any) -> bool:
        if not self._disk.has_plenty():
            if not self._disk.room(db):
                raise disk_full(self._path)
            chunk_table.drop_spares(db, LOG_BYTES)  # They count as room, but records need pages.
        return work(db, *arguments)


def _batches(chunks: Iterable[tuple[str, memoryview]]) -> Iterator[list[tuple[str, memoryview]]]:
    """A few chunks to a transaction, so that other sessions get their turns in between."""
    remaining = iter(chunks)
    while batch := list(islice(remaining, _BATCH_CHUNKS)):
        yield batch
