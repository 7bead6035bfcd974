"""Lets a session be made, or grow, only within its name's quotas.

Each session of a name has a charge in the store: the least room in which it can train on for good.
The charges of a name stay within `max_stored_bytes`, so a run that was admitted is never refused.

- A creation or a growth first takes a hold, which the store grants or refuses in one atomic step.
- What the charges leave of the quota is lent to the name's journals, in proportion to them.
- When that loan shrinks, a session in use takes a snapshot, and `audits.py` sees to the idle ones.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from gradwire.protocol.errors import GradwireError, TooLarge
from gradwire_service.sessions.config.quotas import Quota, Quotas, past_quota
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.sessions.replica.quotas.audits import Audits
from gradwire_service.sessions.replica.renewals import Renewal, remove_soon
from gradwire_service.store import Charge, Charges, SessionKey, Usage, Verdict, stored

if TYPE_CHECKING:
    from gradwire_service.sessions.replica.replica import Replica

logger = logging.getLogger("gradwire")

_FRESH_SECONDS = 5
_LENT = 15 / 16
"""The rest lets the charges grow a little before idle journals must be shortened."""


@dataclass
class _Reading:
    """What this process knows of a name that has a `max_stored_bytes`."""

    nbytes: int = 0
    read_at: float = -math.inf
    most_lent: float = math.inf
    """The longest that any of its journals may be, as a multiple of its charge."""


class _Hold:
    def __init__(self, charges: Charges, key: SessionKey, nbytes: int) -> None:
        self._charges, self._key, self._nbytes, self._token = charges, key, nbytes, unique_name()

    async def take(self, sessions: int | None = None, nbytes: int | None = None) -> Verdict:
        return await self._charges.hold(self._key, self._token, self._nbytes, sessions, nbytes)

    async def release(self) -> None:
        await remove_soon(partial(self._charges.release, self._token), stored.CLAIM_SECONDS)


class QuotaKeeper:
    """Sessions of no name have no quota, and so no charge."""

    def __init__(self, replica: "Replica") -> None:
        self._replica, self._charges = replica, replica.journal.accounts.charges
        self._audits = Audits(replica)
        self._readings: dict[str, _Reading] = {}
        self._in_use: set[str] = set()
        self._known = Quotas()
        self._tidying: asyncio.Task[None] | None = None

    def most_bytes(self, name: str) -> int | None:
        return self._replica.quotas.of(name).max_stored_bytes

    async def usage(self, name: str) -> Usage:
        """The name's exact totals: expired sessions are swept, and uncharged ones are charged."""
        await self._replica.journal.sweep()
        if (usage := await self._charges.usage(name)).uncharged and name:
            await self._audits.recharge(name)
            usage = await self._charges.usage(name)
        return usage

    async def charged(self, name: str) -> int:
        """The sum of a name's charges, a moment ago. While it is in use, `tidy` reads that."""
        self._in_use.add(name)
        reading = self._readings.get(name)
        if reading is None or time.monotonic() - reading.read_at > _FRESH_SECONDS:
            reading = self._note(name, (await self._charges.usage(name)).nbytes)
        return reading.nbytes

    async def lent(self, name: str, quota: int, own_bytes: int) -> float:
        """How many times its charge a session may take. The last sum may not include it yet."""
        multiple = max(1, _LENT * quota / max(own_bytes, await self.charged(name)))
        reading = self._readings[name]
        reading.most_lent = max(reading.most_lent, multiple)
        return multiple

    def check_journals(self, name: str) -> None:
        """Have `tidy` check the name's journals, since one may now be longer than its loan."""
        self._readings.setdefault(name, _Reading()).most_lent = math.inf
        self._in_use.add(name)

    @asynccontextmanager
    async def holding(self, key: SessionKey, nbytes: int, is_new: bool) -> AsyncIterator[None]:
        """Count the session at `nbytes`, or raise `TooLarge`. The body stores it and its charge."""
        quota = self._replica.quotas.of(key.owner)
        most_sessions = quota.max_sessions if is_new else None
        if most_sessions is None and quota.max_stored_bytes is None:
            yield
            return
        hold, renewal = _Hold(self._charges, key, nbytes), None
        try:
            await self._take(hold, key.owner, quota._replace(max_sessions=most_sessions))
            renewal = Renewal(hold.take, stored.CLAIM_SECONDS)
            yield
        finally:
            if renewal:
                renewal.cancel()
            await hold.release()

    async def put(self, key: SessionKey, charge: Charge, up_to: int | None = None) -> bool:
        """Store a charge. False if the store failed; the next step or an audit then stores it."""
        with suppress(GradwireError):
            await self._charges.put(key, charge, charge.number if up_to is None else up_to)
            if reading := self._readings.get(key.owner):
                reading.read_at = -math.inf
            return True
        return False

    def tidy(self) -> None:
        if self._known is not (quotas := self._replica.quotas):
            self._known = quotas
            self._in_use.update(quotas.by_name)
        if self._in_use and (self._tidying is None or self._tidying.done()):
            self._tidying = asyncio.create_task(self._tidy())

    def stop(self) -> list[asyncio.Task[None]]:
        """Cancel the work in the background, and return its tasks to wait for."""
        return [self._tidying] if self._tidying and self._tidying.cancel() else []

    async def _take(self, hold: _Hold, name: str, quota: Quota) -> None:
        bounds = quota.max_sessions, quota.max_stored_bytes
        has_bytes = quota.max_stored_bytes is not None
        if has_bytes and (await self._charges.usage(name)).uncharged:
            await self._audits.recharge(name)
        if not (verdict := await hold.take(*bounds)).is_granted:
            # The totals may still count what has expired, or what release 0.1.0 has deleted.
            await self._replica.journal.sweep()
            if has_bytes and self._audits.has_rested(name):
                await self._audits.recharge(name)
            if not (verdict := await hold.take(*bounds)).is_granted:
                raise _refusal(name, quota, verdict)
        if has_bytes:
            self._note(name, verdict.before.nbytes + verdict.more_bytes)
            self._in_use.add(name)

    def _note(self, name: str, nbytes: int) -> _Reading:
        reading = self._readings.setdefault(name, _Reading())
        reading.nbytes, reading.read_at = nbytes, time.monotonic()
        return reading

    async def _tidy(self) -> None:
        for name in list(self._in_use):
            self._in_use.discard(name)
            try:
                await self._review(name)
            except GradwireError as error:
                logger.debug("A name's usage was not checked: %s", error)
                self.check_journals(name)

    async def _review(self, name: str) -> None:
        if (quota := self.most_bytes(name)) is None:
            self._readings.pop(name, None)
            return
        usage = await self._charges.usage(name)
        reading = self._note(name, usage.nbytes)
        if not usage.uncharged and reading.most_lent <= max(1, quota / max(1, usage.nbytes)):
            return
        if not self._audits.has_rested(name):
            self._in_use.add(name)
            return
        await self._audits.recharge(name)
        self._note(name, (await self._charges.usage(name)).nbytes)
        reading.most_lent = multiple = max(1, _LENT * quota / max(1, reading.nbytes))
        if not await self._audits.shorten_journals(name, multiple):
            self.check_journals(name)


def _refusal(name: str, quota: Quota, verdict: Verdict) -> TooLarge:
    most_sessions, most_bytes, _ = quota
    used = verdict.before
    if verdict.more_sessions and most_sessions is not None and used.sessions >= most_sessions:
        facts = f"This would be session number {used.sessions + 1:,} of its name"
        return past_quota(name, "max_sessions", most_sessions, facts, "Delete some sessions")
    facts = (
        f"This session needs {verdict.more_bytes:,} more bytes of the store to train and take its "
        f"snapshots. Its name's sessions count for {used.nbytes:,}"
    )
    fix = "Delete some sessions" if used.nbytes else "Use a smaller model or optimizer"
    return past_quota(name, "max_stored_bytes", most_bytes or 0, facts, fix)
