"""Lets a replica move a session, or read all its slices at one commit, while others train it."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from msgspec import DecodeError, msgpack

from gradwire_service.sessions.replica.shards.exchange import Exchange
from gradwire_service.store import SessionKey

_LASTS_SECONDS, _RENEW_SECONDS, _POLL_SECONDS = 1.0, 0.25, 0.005
_read = msgpack.Decoder(tuple[SessionKey, bool]).decode


class Pauses:
    """A pause is only a request, and lapses unless renewed. The reader still checks its slices."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._until: dict[tuple[SessionKey, str], float] = {}
        self._own: Counter[SessionKey] = Counter()
        exchange.on_notice = self._hear

    @property
    def are_any(self) -> bool:
        return bool(self._until)

    @asynccontextmanager
    async def pausing(self, key: SessionKey) -> AsyncIterator[None]:
        """Keep other replicas waiting while the body takes the session's lock and works."""
        self._own[key] += 1
        renewal = self.renewing(key)
        try:
            await self.begin(key)
            yield
        finally:
            renewal.cancel()
            self._own -= Counter([key])
            await self.end(key)

    async def begin(self, key: SessionKey) -> None:
        await self._exchange.notify_all(msgpack.encode((key, True)))

    def renewing(self, key: SessionKey) -> asyncio.Task[None]:
        async def renew() -> None:
            while True:
                await self.begin(key)
                await asyncio.sleep(_RENEW_SECONDS)

        return asyncio.create_task(renew())

    async def end(self, key: SessionKey) -> None:
        await self._exchange.notify_all(msgpack.encode((key, False)))

    async def wait(self, key: SessionKey) -> None:
        """Until no other replica has the session paused, or this one has it paused too.

        The caller holds the session's lock. If two replicas that were `pausing` each waited for the
        other, neither would ever get its lock.
        """
        while key not in self._own and self._is_paused(key):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    def _is_paused(self, key: SessionKey) -> bool:
        now = time.monotonic()
        return any(paused == key and now < end for (paused, _), end in self._until.items())

    def _hear(self, sender: str, notice: bytes) -> None:
        now = time.monotonic()
        with suppress(DecodeError):
            key, is_paused = _read(notice)
            self._until[key, sender] = now + _LASTS_SECONDS * is_paused
        self._until = {who: end for who, end in self._until.items() if end > now}
