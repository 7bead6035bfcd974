"""Goes through one name's sessions, to put their charges right and to take back what was lent."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gradwire.protocol.errors import Refused, Unavailable
from gradwire_service.sessions.replica.quotas.charges import charge_for
from gradwire_service.store import SLICES, Charge, Entry, SessionKey, slice_prefix

if TYPE_CHECKING:
    from gradwire_service.sessions.replica.replica import Replica

logger = logging.getLogger("gradwire")

_PAGE = 64
_REST_PER_AUDIT = 10
"""An audit reads all a name's sessions, so the next waits this many times as long as it took."""


class Audits:
    def __init__(self, replica: "Replica") -> None:
        self._replica, self._accounts = replica, replica.journal.accounts
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._rested_at: dict[str, float] = {}

    def has_rested(self, name: str) -> bool:
        return not self._turns[name].locked() and time.monotonic() >= self._rested_at.get(name, 0)

    async def recharge(self, name: str) -> None:
        """Charge anew the sessions that release 0.1.0 made or changed, or whose writer died.

        This takes no session's lock, so a request that holds one may wait for it.
        """
        charges = self._accounts.charges
        async with self._turns[name]:
            with self._timed(name):
                await charges.prune(name)
                async for entry, old in self._sessions(name):
                    if old is None or old.commit != entry.commit:
                        new = await self._work_out(entry)
                        # After a failover, the old charge can be from a record that is gone.
                        await charges.put(entry.key, new, max(new.number, old.number if old else 0))

    async def shorten_journals(self, name: str, multiple: float) -> bool:
        """Snapshot each session that takes more than this multiple of its charge.

        False if some must wait, since they are in use or there is no memory for them now.
        """
        is_done = True
        with self._timed(name):
            async for entry, charge in self._sessions(name):
                keys = [entry.key, *await self._slices_of(entry.key)]
                sizes = [await self._accounts.size(key) for key in keys]
                if charge and sum(sizes) > multiple * charge.nbytes:
                    is_done &= all([await self._shorten(key) for key in keys])
        return is_done

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        ended = time.monotonic()
        rested_at = max(ended, self._rested_at.get(name, 0))
        self._rested_at[name] = rested_at + _REST_PER_AUDIT * (ended - began)

    async def _sessions(self, name: str) -> AsyncIterator[tuple[Entry, Charge | None]]:
        after = SessionKey(name, "")
        await self._replica.room.measure(after)  # On SQLite, this makes the tables for `entries`.
        while page := await self._accounts.entries(after, _PAGE):
            own = [entry for entry in page if entry.key.owner == name]
            charges = await self._accounts.charges.read([entry.key for entry in own])
            for pair in zip(own, charges, strict=True):
                yield pair
            if len(own) < len(page):
                return
            after = page[-1].key

    async def _slices_of(self, key: SessionKey) -> list[SessionKey]:
        summaries, prefix = self._replica.journal.summaries, slice_prefix(key)
        ids: list[str] = []
        while page := await summaries(SLICES, ids[-1] if ids else prefix, _PAGE if ids else 1):
            ids += [id for id, _ in page if id.startswith(prefix)]
            if not page[-1][0].startswith(prefix):
                break
        return [SessionKey(SLICES, id) for id in ids]

    async def _work_out(self, entry: Entry) -> Charge:
        try:
            copy = await self._replica.read_without_tensors(entry.key)
        except Unavailable:
            raise
        except Exception as error:  # It is damaged or needs a plug-in, so it cannot grow either.
            logger.debug("A session is charged by its present size: %s", error)
            keys = [entry.key, *await self._slices_of(entry.key)]
            return Charge(sum([await self._accounts.size(key) for key in keys]), 0, entry.commit)
        nbytes = charge_for(copy.state.setup, copy.need_without_tensors(), copy.history_bytes)
        return Charge(nbytes, copy.number, copy.base.commit)

    async def _shorten(self, key: SessionKey) -> bool:
        if self._replica.session(key).users:
            return False
        try:
            await self._replica.shorten_journal(key)
        except (Refused, Unavailable) as error:
            logger.debug("A journal was not shortened: %s", error)
            return isinstance(error, Refused)
        return True
