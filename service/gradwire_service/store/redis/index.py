"""The sorted set of all sessions, and the `due` set of when each must next be checked.

On a Cluster, the index and a session live on different nodes, so no script can change both. The
session's own hash is authoritative, and a change to it has three steps:

1. List the session, and add an intent: an entry of `due` that comes due after a grace period.
2. Change the session.
3. Make the index match the session, and remove the intent.

If the process dies in between, `sweep` finds the intent and does step 3.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from gradwire.protocol.errors import StoreFull

from ..journal import SLICES, ChunkMissing, SessionKey
from ..stored import key_text, parse_key
from . import keys, scripts
from .client import RedisClient

GRACE_MILLISECONDS = 60_000
_BATCH = 100


class _Status(NamedTuple):
    summary: bytes
    ttl: bytes
    expires_in: int | None


class Index:
    """Lists every live session. It may also list a dead one, until the next sweep."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    @asynccontextmanager
    async def changing(self, key: SessionKey, token: str = "") -> AsyncIterator[None]:
        """Steps 1 and 3, around code that creates or removes a session or changes its lifetime."""
        intent = f"{key_text(key)} {token or secrets.token_hex(8)}"
        await self.run("announce", key_text(key), intent, GRACE_MILLISECONDS)
        try:
            yield
        except (ChunkMissing, StoreFull):
            await self._reconcile(key, intent)
            raise
        await self._reconcile(key, intent)

    async def restore(self, key: SessionKey) -> None:
        """List a live session again if a failover of the index's node has lost it."""
        if await self._client.call(keys.SESSIONS, ("ZSCORE", keys.SESSIONS, key_text(key))) is None:
            await self._review(key)

    async def summaries(self, owner: str, after: str, limit: int) -> list[tuple[str, bytes]]:
        page: list[tuple[str, bytes]] = []
        while wanted := min(limit - len(page), _BATCH):
            listed = await self._listed(owner, after, wanted)
            statuses = await asyncio.gather(*map(self._inspect, listed))
            page += [(k.id, s.summary) for k, s in zip(listed, statuses, strict=True) if s]
            if len(listed) < wanted:
                break
            after = listed[-1].id
        return page

    async def count(self) -> int:
        await self._sweep_batch()
        before_slices = "ZLEXCOUNT", keys.SESSIONS, "-", f"({SLICES}"  # Their keys sort last.
        return int(await self._client.call(keys.SESSIONS, before_slices))

    async def sweep(self) -> None:
        while await self._sweep_batch() == _BATCH:
            pass

    async def run(self, *arguments: str | int | bytes) -> Any:
        """An operation of index.lua or accounts.lua, by name."""
        return await self._client.run(scripts.INDEX, keys.OF_INDEX, *arguments)

    async def _sweep_batch(self) -> int:
        due = await self.run("take_due", _BATCH, GRACE_MILLISECONDS)
        outcomes = await asyncio.gather(*map(self._sweep_entry, due), return_exceptions=True)
        for failure in filter(None, outcomes):
            raise failure
        return len(due)

    async def _sweep_entry(self, entry: bytes) -> None:
        """Reuse the entry's token, or each sweep that fails would leave one more intent."""
        session, _, token = entry.decode().partition(" ")
        await self._review(parse_key(session), token or "expiry")

    async def _review(self, key: SessionKey, token: str = "") -> None:
        """Make the index match the session, which is removed if it has expired."""
        async with self.changing(key, token):
            pass

    async def _reconcile(self, key: SessionKey, intent: str) -> None:
        """Step 3. It repeats if another process changed the session while the index was written."""
        status = await self._inspect(key)
        while True:
            if status is None:
                await self.run("absent", key_text(key))
            else:
                expires_in = "" if status.expires_in is None else status.expires_in
                await self.run("present", key_text(key), expires_in)
            written, status = status, await self._inspect(key)
            if (written and written.ttl) == (status and status.ttl):
                break
        await self._client.call(keys.DUE, ("ZREM", keys.DUE, intent))

    async def _listed(self, owner: str, after: str, limit: int) -> list[SessionKey]:
        start, end = ("(" + key_text(SessionKey(owner, id)) for id in (after, "~"))
        command = ("ZRANGE", keys.SESSIONS, start, end, "BYLEX", "LIMIT", 0, limit)
        found = await self._client.call(keys.SESSIONS, command)
        return [parse_key(session.decode()) for session in found]

    async def _inspect(self, key: SessionKey) -> _Status | None:
        reply = await self._client.run(scripts.INSPECT, [keys.session(key)])
        return _Status(*reply) if reply else None
