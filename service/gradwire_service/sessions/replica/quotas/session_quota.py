"""One session's or slice's part in keeping its name within `max_stored_bytes`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from weakref import ref

from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.replica.archive import ALLOWED_BYTES
from gradwire_service.sessions.replica.hot_copy import HotCopy
from gradwire_service.sessions.replica.quotas.charges import charge_for, journals_of
from gradwire_service.sessions.replica.quotas.keeper import QuotaKeeper
from gradwire_service.sessions.replica.room.footprints import Need, in_store
from gradwire_service.store import SLICES, Charge, SessionKey, name_of

_SLIGHT_BYTES = 12 << 10
"""A longer number in the settings can take a need up by one step of 8 KiB, and is never refused."""
_UNPAGED_BYTES = 128 << 10
"""A resume puts the points since the last snapshot in a page, and is never refused for those."""


class SessionQuota:
    """Only a change of settings, a restore or a new token can be refused.

    What training itself adds, such as a worker's name or a key, is bounded. It is counted as it
    comes. A slice has no charge, since its session's covers it.
    """

    def __init__(self, keeper: QuotaKeeper, key: SessionKey) -> None:
        self._keeper, self._key, self.name = keeper, key, name_of(key)
        self._is_charged = bool(self.name) and key.owner != SLICES
        self._stored: tuple[ref[Setup], int] | None = None
        """The last charge that this process stored, and the setup for which that holds."""

    @property
    def has_quota(self) -> bool:
        return self._keeper.most_bytes(self.name) is not None

    async def allows_journal(self, copy: HotCopy, coming_bytes: int) -> bool:
        """Whether the journal may grow by this much without a snapshot first."""
        if (quota := self._keeper.most_bytes(self.name)) is None:
            return True
        need, journal = copy.least_need, in_store(copy.backlog_bytes + coming_bytes)
        taken = in_store(copy.base.nbytes) + journal
        if journal <= need.journal or taken <= sum(need):
            return True
        return taken <= sum(need) * await self._keeper.lent(self.name, quota, sum(need))

    async def allows_history(self, copy: HotCopy, more_bytes: int) -> bool:
        if (quota := self._keeper.most_bytes(self.name)) is None:
            return True
        now = max(copy.history_bytes, ALLOWED_BYTES)
        old, new = (charge_for(copy.state.setup, copy.need, n) for n in (now, now + more_bytes))
        return new == old or await self._keeper.charged(self.name) + new - old <= quota

    def must_charge(self, copy: HotCopy, need: Need | None) -> bool:
        """Whether the next record needs `charging`. `need` is given if the record may change it."""
        if not self._is_charged:
            return False
        # The last process to change the settings may have died before it stored the charge.
        return need is not None or (self.has_quota and self._stored_for(copy) is None)

    @asynccontextmanager
    async def holding(
        self, copy: HotCopy, after: State, need: Need, history_bytes: int | None
    ) -> AsyncIterator[int]:
        """Yields the charge after a record, or raises `TooLarge`. A restore has `history_bytes`."""
        before, history = copy.state, copy.history_bytes if history_bytes is None else history_bytes
        new, is_growth = charge_for(after.setup, need, history), False
        has_more_tokens = len(after.ledger.tokens) > len(before.ledger.tokens)
        if self.has_quota and (has_more_tokens or after.setup is not before.setup):
            slight = 0 if has_more_tokens else _SLIGHT_BYTES * journals_of(after.setup)
            slight += 0 if history_bytes is None else _UNPAGED_BYTES
            is_growth = new - charge_for(before.setup, copy.need, copy.history_bytes) > slight
        async with self._keeper.holding(self._key, new, False) if is_growth else nullcontext():
            yield new

    @asynccontextmanager
    async def charging(
        self, copy: HotCopy, after: State, need: Need, history_bytes: int | None
    ) -> AsyncIterator[None]:
        """As `holding`, around the code that appends the record. It then stores the charge."""
        async with self.holding(copy, after, need, history_bytes) as nbytes:
            yield
            stored, setup = self._stored_for(copy), after.setup
            # Sparse rows come and go with each step, so the next snapshot takes those off.
            if (
                stored is None
                or nbytes > stored
                or (nbytes < stored and setup is not copy.state.setup)
            ):
                await self._put(setup, Charge(nbytes, copy.number + 1, copy.base.commit))
            else:
                self._stored = ref(setup), stored
        if history_bytes is not None:
            self._keeper.check_journals(self.name)

    async def note_snapshot(self, copy: HotCopy) -> None:
        if self._is_charged:
            nbytes = charge_for(setup := copy.state.setup, copy.need, copy.history_bytes)
            await self._put(setup, Charge(nbytes, copy.number, copy.base.commit))

    def _stored_for(self, copy: HotCopy) -> int | None:
        return self._stored[1] if self._stored and self._stored[0]() is copy.state.setup else None

    async def _put(self, setup: Setup, charge: Charge) -> None:
        self._stored = None
        if await self._keeper.put(self._key, charge):
            self._stored = ref(setup), charge.nbytes
