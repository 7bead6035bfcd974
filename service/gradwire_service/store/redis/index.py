"""The list of all sessions, and when each must next be looked at.

On a Cluster the index and a session live on different nodes, so no script can change both. The
session is the truth. Whoever changes it first lists it and leaves an intent among the due entries,
then makes the index agree and takes the intent back. After a crash, `sweep` finishes that work.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from gradwire.protocol.errors import StoreFull

from ..journal import ChunkMissing, SessionKey
from ..stored import key_text, parse_key
from . import keys, scripts
from .client import Client

GRACE_MILLISECONDS = 60_000
_BATCH = 100


class _Status(NamedTuple):
    summary: bytes
    ttl: bytes
    expires_in: int | None


class Index:
    def __init__(self, client: Client) -> None:
        self._client = client

    @asynccontextmanager
    async def changing(self, key: SessionKey, token: str = "") -> AsyncIterator[None]:
        """Surrounds whatever creates or removes a session, or changes its time to live."""
        intent = f"{key_text(key)} {token or secrets.token_hex(8)}"
        await self.run("announce", key_text(key), intent, GRACE_MILLISECONDS)
        try:
            yield
        except (ChunkMissing, StoreFull):
            await self._settle(key, intent)
            raise
        await self._settle(key, intent)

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
        return int(await self._client.call(keys.SESSIONS, ("ZCARD", keys.SESSIONS)))

    async def sweep(self) -> None:
        while await self._sweep_batch() == _BATCH:
            pass

    async def run(self, *arguments: str | int | bytes) -> Any:
        """An operation of index.lua or accounts.lua, by name."""
        command = (*scripts.INDEX, len(keys.OF_INDEX), *keys.OF_INDEX, *arguments)
        return await self._client.call(keys.SESSIONS, command)

    async def _sweep_batch(self) -> int:
        due = await self.run("take_due", _BATCH, GRACE_MILLISECONDS)
        outcomes = await asyncio.gather(*map(self._attend, due), return_exceptions=True)
        for failure in filter(None, outcomes):
            raise failure
        return len(due)

    async def _attend(self, entry: bytes) -> None:
        """An intent is taken over, so that sweeps that keep failing do not multiply it."""
        session, _, token = entry.decode().partition(" ")
        await self._review(parse_key(session), token or "expiry")

    async def _review(self, key: SessionKey, token: str = "") -> None:
        async with self.changing(key, token):
            pass

    async def _settle(self, key: SessionKey, intent: str) -> None:
        """Look again after writing: another process may have changed the session in between."""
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
        session = keys.session(key)
        reply = await self._client.call(session, (*scripts.INSPECT, 1, session))
        return _Status(*reply) if reply else None
