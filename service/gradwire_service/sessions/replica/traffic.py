"""Counts each session's bytes in and out. A step only adds to a tally, which is stored later."""

import asyncio
from contextlib import suppress
from weakref import WeakValueDictionary

from gradwire.protocol.errors import GradwireError
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.store import Journal, SessionKey, Traffic

Account = tuple[SessionKey, str]
"""A session's key and its epoch, so that a later session of the same id starts from zero."""


class Tallies:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._unstored: dict[Account, list[int]] = {}
        self._storing: WeakValueDictionary[Account, asyncio.Lock] = WeakValueDictionary()

    def add(self, account: Account, bytes_in: int, bytes_out: int) -> None:
        tally = self._unstored.setdefault(account, [0, 0])
        tally[0] += bytes_in
        tally[1] += bytes_out

    async def total(self, account: Account) -> Traffic:
        """All that this process has counted, and all that others have stored."""
        async with self._storing.setdefault(account, asyncio.Lock()):
            stored = await self._journal.traffic(*account)
            bytes_in, bytes_out = self._unstored.get(account, (0, 0))
            return Traffic(stored.bytes_in + bytes_in, stored.bytes_out + bytes_out)

    async def store(self) -> None:
        await asyncio.gather(*map(self._store, list(self._unstored)))

    async def _store(self, account: Account) -> None:
        async with self._storing.setdefault(account, asyncio.Lock()):
            if tally := self._unstored.pop(account, None):
                # A write that fails may still have been made, so it is not tried again.
                with suppress(GradwireError):
                    await self._journal.add_traffic(*account, unique_name(), Traffic(*tally))
