"""Each operation on a session is one Lua script, and so atomic on any topology."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from hiredis import ReplyError

from .. import stored
from ..journal import Chunk, Journal, Listing, Record, SessionKey, Tail
from . import chunks as chunk_keys
from . import keys, scripts
from .accounts import RedisAccounts
from .client import Client
from .failures import explain
from .index import Index
from .info import Info
from .link import Command
from .topology import REDIS_PY_ERRORS
from .url import parse
from .wakeups import Wakeups

_TTL_CHANGES = -1
_LONGEST_TTL_SECONDS = 1e12  # Lua counts milliseconds exactly only so far.


class RedisJournal(Journal):
    def __init__(self, url: str) -> None:
        self._client = Client(parse(url))
        self._index = Index(self._client)
        self._info = Info(self._client)
        self.accounts = RedisAccounts(self._client, self._index, self._info)
        self._wakeups = Wakeups(self._client)
        self.description = f"Redis at {self._client.url.shown}"

    async def open(self, on_wake: Callable[[SessionKey | None], None]) -> None:
        try:
            await self._connect(on_wake)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        await self._wakeups.stop()
        await self._client.close()

    async def ping(self) -> None:
        await self._client.call(keys.FORMAT, (*scripts.PING, 1, keys.FORMAT))

    async def create(self, key: SessionKey, snapshot: Record, listing: Listing) -> bool:
        async with self._index.changing(key):
            return bool(await self._write(scripts.CREATE, key, snapshot, *_listed(listing)))

    async def append(self, key: SessionKey, record: Record, listing: Listing, wake: bool) -> bool:
        news = self._wakeups.news(key) if wake else ""
        arguments = (*_listed(listing), record.parent, self._wakeups.channel, news)
        outcome = await self._write(scripts.APPEND, key, record, *arguments, "")
        if outcome == _TTL_CHANGES:
            async with self._index.changing(key):
                outcome = await self._write(scripts.APPEND, key, record, *arguments, "indexed")
        return bool(outcome)

    async def read(self, key: SessionKey, after: int | None) -> Tail | None:
        reply = await self._run(
            scripts.READ, key, "" if after is None else after, stored.READ_BYTES
        )
        if reply is None:
            return None
        if after is None:
            await self._index.restore(key)
        number, commit, snapshot_number, position, *found = reply
        return stored.decode_tail(key, (number, commit.decode()), snapshot_number, position, found)

    async def compact(self, key: SessionKey, snapshot: Record) -> bool:
        return bool(await self._write(scripts.COMPACT, key, snapshot))

    async def delete(self, key: SessionKey) -> bool:
        news = self._wakeups.channel, self._wakeups.news(key)
        async with self._index.changing(key):
            return bool(await self._run(scripts.DELETE, key, *news))

    async def stage(self, key: SessionKey, chunks: Sequence[tuple[str, memoryview]]) -> bool:
        return await chunk_keys.stage(self._client, key, chunks)

    async def renew(self, key: SessionKey, names: Sequence[str]) -> list[str]:
        return await chunk_keys.renew(self._client, key, names)

    async def discard(self, key: SessionKey, names: Sequence[str]) -> None:
        await chunk_keys.discard(self._client, key, names)

    async def fetch(self, key: SessionKey, chunks: Sequence[Chunk], into: memoryview) -> None:
        await chunk_keys.fetch(self._client, key, chunks, into)

    async def summaries(self, owner: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        return await self._index.summaries(owner, after, limit)

    async def count(self) -> int:
        return await self._index.count()

    async def room(self, key: SessionKey) -> int | None:
        memory = await self._info.memory(keys.session(key))
        return memory[1] if memory else None

    async def sweep(self) -> None:
        await self._index.sweep()

    async def _connect(self, on_wake: Callable[[SessionKey | None], None]) -> None:
        client = self._client
        try:
            await client.open()
            for address in client.topology.primaries():
                await self._info.check_fitness(address)
            stored.check_format(int(await client.call(keys.FORMAT, ("GET", keys.FORMAT)) or 0))
            await self._wakeups.start(on_wake)
        except (ReplyError, *REDIS_PY_ERRORS) as error:
            raise explain(client.url, error) from None

    async def _run(self, script: Command, key: SessionKey, *arguments: str | int) -> Any:
        session = keys.session(key)
        return await self._client.call(session, (*script, 1, session, *arguments))

    async def _write(
        self, script: Command, key: SessionKey, record: Record, *arguments: str | int | bytes
    ) -> Any:
        """Run a script that stores `record` and commits its chunks."""
        session = keys.session(key)
        names = [keys.chunk(key, chunk.name) for chunk in record.chunks]
        sizes = [chunk.size for chunk in record.chunks]
        values = record.number, record.commit, stored.encode(record), *arguments, *sizes
        return await self._client.call(session, (*script, 1 + len(names), session, *names, *values))


def _listed(listing: Listing) -> tuple[bytes, int | str]:
    ttl = listing.ttl_seconds
    return listing.summary, "" if ttl is None else math.ceil(min(ttl, _LONGEST_TTL_SECONDS) * 1000)
