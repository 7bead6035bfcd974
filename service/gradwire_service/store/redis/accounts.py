"""Promises and claims, beside the index. Sums are by Cluster slot, so they follow a migration."""

import asyncio

from .. import stored
from ..accounts import Accounts, Entry, Fullness, Promise, Space
from ..journal import SessionKey
from . import keys, scripts
from .charges import RedisCharges
from .client import RedisClient
from .index import Index
from .info import ServerInfo

_MARGIN_SHARE, _LARGEST_MARGIN = 8, 256 << 20
"""An eighth of the cap, up to 256 MiB, is left for Redis's own connection buffers and tables."""


class RedisAccounts(Accounts):
    def __init__(self, client: RedisClient, index: Index, info: ServerInfo) -> None:
        self._client, self._index, self._info = client, index, info
        self._capped: set[object] = set()
        self.charges = RedisCharges(index)

    async def fullness(self) -> Fullness:
        nodes = await asyncio.gather(*map(self._info.fullness, self._client.topology.primaries()))
        used = [node.used for node in nodes if node.used is not None]
        caps = [node.cap for node in nodes if node.cap]
        return Fullness(*(sum(each) if len(each) == len(nodes) else None for each in (used, caps)))

    def node_of(self, key: SessionKey) -> object:
        if self._client.url.kind != "cluster":
            return None
        return self._client.topology.address_of(keys.session(key))

    async def space(self, key: SessionKey) -> Space | None:
        node, session = self.node_of(key), keys.session(key)
        if node not in self._capped and not await self._info.memory(session):
            return None
        # Read the claims before the memory. A snapshot that finishes in between is then counted
        # twice, which is safe. In the other order it would be missed.
        owed, largest, claims, unpromised = await self._index.run("totals")
        if (memory := await self._info.memory(session)) is None:
            self._capped.discard(node)
            return None
        self._capped.add(node)
        cap, free = memory
        topology = self._client.topology
        here = topology.address_of(session)

        def is_here(slot: bytes) -> bool:
            return topology.address_of_slot(int(slot)) == here

        by_slot = zip(owed[::2], owed[1::2], strict=True)
        return Space(
            free,
            min(cap // _MARGIN_SHARE, _LARGEST_MARGIN),
            sum(int(nbytes) for slot, nbytes in by_slot if is_here(slot)),
            largest,
            {name.decode(): int(n) for _, name, slot, n in sorted(claims) if is_here(slot)},
            unpromised,
        )

    async def promise(self, key: SessionKey, promise: Promise) -> None:
        entry = " ".join(map(str, (self._slot(key), promise.owed, *promise)))
        await self._index.run("promise", stored.key_text(key), entry)

    async def claim(self, key: SessionKey, name: str, nbytes: int) -> None:
        lifetime = int(stored.CLAIM_SECONDS * 1000)
        await self._index.run("claim", name, self._slot(key), nbytes, lifetime)

    async def release(self, name: str) -> None:
        await self._client.call(keys.CLAIMS, ("HDEL", keys.CLAIMS, name))

    async def entries(self, after: SessionKey | None, limit: int) -> list[Entry]:
        start = b"(" + stored.key_text(after).encode() if after else b"-"
        while listed := await self._index.run("promises", start, limit):
            found = await asyncio.gather(*(self._entry(*pair) for pair in listed))
            if entries := [entry for entry in found if entry]:
                return entries
            start = b"(" + listed[-1][0]
        return []

    async def size(self, key: SessionKey) -> int:
        return int(await self._client.run(scripts.SIZE, [keys.session(key)]))

    async def _entry(self, listed: bytes, entry: bytes | None) -> Entry | None:
        key = stored.parse_key(listed.decode())
        if not (found := await self._client.run(scripts.BASE, [keys.session(key)])):
            return None
        promise = None
        if entry:
            _, _, snapshot, journal, size, commit = entry.decode().split(" ")
            promise = Promise(int(snapshot), int(journal), int(size), commit)
        return Entry(key, promise, found[0].decode(), found[1])

    def _slot(self, key: SessionKey) -> int:
        return keys.slot(keys.session(key)) if self._client.url.kind == "cluster" else 0
