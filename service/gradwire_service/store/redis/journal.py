"""The journal on Redis or Valkey: alone, under Sentinel, or as a Cluster."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from hiredis import ReplyError

from .. import stored
from ..journal import (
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
from . import keys, scripts
from .accounts import RedisAccounts
from .client import RedisClient, explain
from .index import Index
from .info import ServerInfo
from .redis_socket import Command
from .topology import REDIS_PY_ERRORS
from .url import parse
from .wakeups import Wakeups

_CHUNKS_IN_FLIGHT = 4  # For each call. That is enough to keep Redis busy.
_TRAFFIC = "traffic:"
_TTL_CHANGES, _WAS_THERE = -1, 2  # Replies of append.lua.
_LONGEST_TTL_SECONDS = 1e12  # Lua counts milliseconds exactly only so far.


class RedisJournal(Journal):
    """Each operation on a session is one Lua script, and so is atomic on any topology.

    Chunks move by plain SET and GET, since a script's arguments are several times slower.
    """

    # With AdamW's snapshot, of four models, and the one that replaces it, that stays under twenty.
    models_per_snapshot = 8

    def __init__(self, url: str) -> None:
        self._client = RedisClient(parse(url))
        self._index = Index(self._client)
        self._info = ServerInfo(self._client)
        self.accounts = RedisAccounts(self._client, self._index, self._info)
        self.mail = self._wakeups = Wakeups(self._client)
        self.description = f"Redis at {self._client.url.shown}"

    async def open(self, on_wake: Callable[[SessionKey | None], None]) -> None:
        client = self._client
        try:
            await client.open()
            for address in client.topology.primaries():
                await self._info.check_suitable(address)
            stored.check_format(int(await client.call(keys.FORMAT, ("GET", keys.FORMAT)) or 0))
            await self._wakeups.start(on_wake)
        except BaseException as error:
            await self.close()
            if isinstance(error, (ReplyError, *REDIS_PY_ERRORS)):
                raise explain(client.url, error) from None
            raise

    async def close(self) -> None:
        await self._wakeups.stop()
        await self._client.close()

    async def ping(self) -> None:
        await self._client.run(scripts.PING, [keys.FORMAT])

    async def create(self, key: SessionKey, snapshot: Record, listing: Listing) -> bool:
        async with self._index.changing(key):
            return bool(await self._write(scripts.CREATE, key, snapshot, *_listed(listing)))

    async def append(self, key: SessionKey, record: Record, listing: Listing, wake: bool) -> bool:
        message = self._wakeups.message(key) if wake else ""
        arguments = (*_listed(listing), record.parent, self._wakeups.channel, message)
        outcome = await self._write(scripts.APPEND, key, record, *arguments, "")
        if outcome == _TTL_CHANGES:
            async with self._index.changing(key):
                outcome = await self._write(scripts.APPEND, key, record, *arguments, "indexed")
        return bool(outcome) and not (outcome == _WAS_THERE and key.owner == SLICES)

    async def read(self, key: SessionKey, after: int | None) -> Tail | None:
        start = "" if after is None else after
        reply = await self._client.run(scripts.READ, [keys.session(key)], start, stored.READ_BYTES)
        if reply is None:
            return None
        if after is None:
            await self._index.restore(key)
        number, commit, snapshot_number, position, *found = reply
        return stored.decode_tail(key, (number, commit.decode()), snapshot_number, position, found)

    async def head(self, key: SessionKey) -> str | None:
        commit = await self._client.run(scripts.HEAD, [keys.session(key)])
        return commit.decode() if commit else None

    async def latest(self, key: SessionKey) -> Latest | None:
        if reply := await self._client.run(scripts.LATEST, [keys.session(key)]):
            number, commit, summary = reply
            return Latest(number, commit.decode(), summary)
        return None

    async def compact(self, key: SessionKey, snapshot: Record) -> bool:
        return bool(await self._write(scripts.COMPACT, key, snapshot))

    async def delete(
        self, key: SessionKey, head: str | None = None, number: int | None = None
    ) -> bool:
        wakeup = self._wakeups.channel, self._wakeups.message(key)
        wanted = [each for each in (head, number) if each is not None]
        async with self._index.changing(key):
            names = [keys.session(key)]
            return bool(await self._client.run(scripts.DELETE, names, *wakeup, *wanted))

    async def stage(self, key: SessionKey, chunks: Sequence[tuple[str, memoryview]]) -> bool:
        taken = []

        async def put(name: str, data: memoryview) -> None:
            chunk = keys.chunk(key, name)
            command = "SET", chunk, data, "NX", "PX", _staged_milliseconds()
            if not await self._client.call(chunk, command, bulk=True):
                taken.append(name)

        await _move_all(put, chunks)
        return not taken

    async def renew(self, key: SessionKey, names: Sequence[str]) -> list[str]:
        if not (chunks := [keys.chunk(key, name) for name in names]):
            return []
        gone = await self._client.run(scripts.RENEW, chunks, _staged_milliseconds())
        return [keys.chunk_name(chunk.decode()) for chunk in gone]

    async def discard(self, key: SessionKey, names: Sequence[str]) -> None:
        if names:
            await self._client.run(scripts.DISCARD, [keys.chunk(key, name) for name in names])

    async def fetch(self, key: SessionKey, chunks: Sequence[Chunk], into: memoryview) -> None:
        async def get(name: str, buffer: memoryview) -> None:
            chunk = keys.chunk(key, name)
            reply = await self._client.call(chunk, ("GET", chunk), bulk=True, into=buffer)
            if isinstance(reply, bytes) and len(reply) == len(buffer):
                buffer[:] = reply
            elif reply != len(buffer):  # The length means that it was read in place.
                raise ChunkMissing(name)

        await _move_all(get, list(stored.chunk_buffers(chunks, into)))

    async def add_traffic(self, key: SessionKey, epoch: str, token: str, more: Traffic) -> None:
        await self._client.run(scripts.TRAFFIC, [keys.session(key)], _TRAFFIC + epoch, token, *more)

    async def traffic(self, key: SessionKey, epoch: str) -> Traffic:
        session = keys.session(key)
        found = await self._client.call(session, ("HGET", session, _TRAFFIC + epoch))
        return Traffic(*map(int, found.split()[:2])) if found else Traffic()

    async def summaries(self, owner: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        return await self._index.summaries(owner, after, limit)

    async def owners(self) -> list[str]:
        return sorted(owner.decode() for owner in await self._index.run("owners", SLICES))

    async def count(self) -> int:
        return await self._index.count()

    async def sweep(self) -> None:
        await self._index.sweep()

    async def _write(
        self, script: Command, key: SessionKey, record: Record, *arguments: str | int | bytes
    ) -> Any:
        """Run a script that stores `record` and commits its chunks."""
        names = [keys.session(key), *(keys.chunk(key, chunk.name) for chunk in record.chunks)]
        sizes = [chunk.size for chunk in record.chunks]
        values = record.number, record.commit, stored.encode(record), *arguments, *sizes
        return await self._client.run(script, names, *values)


def _listed(listing: Listing) -> tuple[bytes, int | str]:
    ttl = listing.ttl_seconds
    return listing.summary, "" if ttl is None else math.ceil(min(ttl, _LONGEST_TTL_SECONDS) * 1000)


def _staged_milliseconds() -> int:
    return int(stored.STAGED_SECONDS * 1000)


async def _move_all(
    move: Callable[[str, memoryview], Awaitable[None]], chunks: Sequence[tuple[str, memoryview]]
) -> None:
    """Move a few chunks at a time. Once this returns or raises, no task uses their buffers."""
    remaining = iter(chunks)

    async def work() -> None:
        for name, buffer in remaining:
            await move(name, buffer)

    if len(chunks) <= 1:
        await work()
        return
    try:
        async with asyncio.TaskGroup() as group:
            for _ in chunks[:_CHUNKS_IN_FLIGHT]:
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
