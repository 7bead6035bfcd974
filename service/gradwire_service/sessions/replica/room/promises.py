"""Lets a session be made, or grow, only if the store can carry it beside all the others.

Room that journals have borrowed is taken back with snapshots. `space.py` has the rules.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol

from gradwire.protocol.errors import GradwireError, StoreFull
from gradwire_service.sessions.replica.room.space import (
    Claim,
    Room,
    claimed_by_snapshots,
    spare,
    without_snapshots,
)
from gradwire_service.store import Entry, Promise, SessionKey, Space

logger = logging.getLogger("gradwire")

_PAGE, _AUDITED_AT_ONCE = 200, 20
_ATTEMPTS, _PAUSE_SECONDS = 6, 0.05
_REST_PER_SURVEY = 10
"""A survey reads every session, so the next one waits this many times as long as it took."""
_SHARES_BEFORE_SURVEY = 256
"""While older sessions have no promises yet, new ones get one such share of the spare room."""
_NO_SESSION = SessionKey("", "-")


class Sessions(Protocol):
    """What this file needs of the `Replica`."""

    async def renew_promise(self, key: SessionKey) -> Promise: ...

    async def shorten_journal(self, key: SessionKey) -> None: ...


class _Journal(NamedTuple):
    nbytes: int
    promised: int
    key: SessionKey


class _Found(NamedTuple):
    """Room that a survey found, and that `spare` does not show."""

    hidden: int
    allowance: int
    """What may still be granted without another survey."""
    until: float


class Promises:
    """A survey reads every session's size, to find room that the store's totals do not show."""

    def __init__(self, room: Room, sessions: Sessions) -> None:
        self._room, self._accounts, self._sessions = room, room.accounts, sessions
        self._granting, self._surveying = asyncio.Lock(), asyncio.Lock()
        self._journals: list[_Journal] = []
        self._survey_after = 0.0
        self._granted_unchecked = 0
        self._found: dict[object, _Found] = {}
        self._audited: SessionKey | None = None
        self._tidying: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def growing(self, key: SessionKey, nbytes: int, snapshot: int) -> AsyncIterator[None]:
        """Hold `nbytes` more for a session whose snapshots reach this size, or raise `StoreFull`.

        The body stores the change, and then the session's new promise.
        """
        if space := await self._measure(key, nbytes + snapshot):
            nbytes += max(0, snapshot - space.largest)
        if not space or self._room.take_credit(key, nbytes):
            yield
            return
        async with self._granting:
            if (space := await self._room.measure(key)) and nbytes > spare(space):
                # Refuse a hopeless case now: its claim would make every session take a snapshot.
                journals = self._on_node(key, await self._survey(may_be_old=True))
                left = spare(space) + sum(journal.nbytes for journal in journals)
                if nbytes > left + claimed_by_snapshots(space):
                    raise _refusal(nbytes, left)
            # Workers that create one session at once share this name, and so count once.
            async with Claim(self._accounts, key, f"growth {key.owner}:{key.id}", nbytes) as claim:
                await self._make_room(key, claim.name, nbytes)
                yield

    def tidy(self) -> None:
        if self._tidying is None or self._tidying.done():
            self._tidying = asyncio.create_task(self._tidy())

    def stop(self) -> list[asyncio.Task[None]]:
        """Cancel the work in the background, and return its tasks to wait for."""
        return [self._tidying] if self._tidying and self._tidying.cancel() else []

    async def _measure(self, key: SessionKey, nbytes: int | None = None) -> Space | None:
        """Sessions from release 0.1.0, or from before there was a cap, get their promises first.

        A growth of `nbytes` that is slight beside the spare room leaves that to the background.
        """
        space = await self._room.measure(key)
        if space and self._room.lacks_promises(space):
            if nbytes and self._granted_unchecked + nbytes <= spare(space) // _SHARES_BEFORE_SURVEY:
                self._granted_unchecked += nbytes
                return space
            await self._survey(may_be_old=True)
            if (space := await self._room.measure(key)) and space.unpromised > 0:
                await self._survey(may_be_old=False)  # The last survey missed these sessions.
                space = await self._room.measure(key)
        self._room.is_surveyed, self._granted_unchecked = space is not None, 0
        return space

    async def _make_room(self, key: SessionKey, claim: str, nbytes: int) -> None:
        space = await self._room.measure(key)
        if space is None or nbytes <= spare(space, claim):
            return
        found = self._found.pop(node := self._accounts.node_of(key), None)
        if (
            found
            and time.monotonic() < found.until
            and nbytes <= min(found.allowance, spare(space, claim) + found.hidden)
        ):
            self._found[node] = found._replace(allowance=found.allowance - nbytes)
            return
        for attempt in range(_ATTEMPTS):
            async with self._room.turn(key, 0):  # With no snapshot under way, the figures add up.
                journals = self._on_node(key, await self._survey(may_be_old=False))
                if (space := await self._room.measure(key)) is None:
                    return
            # `spare` subtracts a journal twice: as memory in use, and as part of a promise.
            hidden = sum(min(journal.nbytes, journal.promised) for journal in journals)
            left = spare(without_snapshots(space), claim) + hidden
            if nbytes <= left:
                # Later snapshots turn hidden room into spare room, which then counts twice.
                # So the allowance is brief, and small enough for the store's margin to cover.
                allowance = min(left - nbytes, space.margin) // 2
                self._found[node] = _Found(hidden, allowance, self._survey_after)
                return
            borrowed = sum(max(0, journal.nbytes - journal.promised) for journal in journals)
            if nbytes > left + borrowed:
                raise _refusal(nbytes, left + borrowed)
            await self._take_back(journals, nbytes - left)
            await asyncio.sleep(attempt * _PAUSE_SECONDS)  # Busy sessions shorten their own.
        raise _refusal(nbytes, left)

    async def _take_back(self, journals: list[_Journal], nbytes: int) -> None:
        """The longest journals first. A session in use takes its own snapshot at its next step."""
        for journal in sorted(journals, reverse=True):
            if nbytes > 0 and journal.nbytes > journal.promised:
                try:
                    await self._sessions.shorten_journal(journal.key)
                    nbytes -= journal.nbytes - journal.promised
                except GradwireError as error:
                    logger.debug("A journal was not shortened: %s", error)

    async def _survey(self, may_be_old: bool) -> list[_Journal]:
        """Every session's journal. Promises that are missing or out of date are made anew."""
        async with self._surveying:
            if may_be_old and time.monotonic() < self._survey_after:
                return self._journals
            began, journals, after = time.monotonic(), [], None
            while entries := await self._accounts.entries(after, _PAGE):
                for entry in entries:
                    if (promise := await self._checked(entry)) and entry.records:
                        nbytes = await self._accounts.size(entry.key) - promise.stored
                        journals.append(_Journal(max(0, nbytes), promise.journal, entry.key))
                after = entries[-1].key
            ended = time.monotonic()
            self._journals = journals
            self._survey_after = ended + _REST_PER_SURVEY * (ended - began)
            return journals

    def _on_node(self, key: SessionKey, journals: list[_Journal]) -> list[_Journal]:
        node = self._accounts.node_of(key)
        return [journal for journal in journals if self._accounts.node_of(journal.key) == node]

    async def _checked(self, entry: Entry) -> Promise | None:
        if entry.promise and entry.promise.commit == entry.commit:
            return entry.promise
        try:
            return await self._sessions.renew_promise(entry.key)
        except GradwireError as error:  # One damaged session must not stop the others.
            logger.debug("A session's promise was not renewed: %s", error)
            return None

    async def _tidy(self) -> None:
        room = self._room
        try:
            if not room.nodes:
                await self._measure(_NO_SESSION)
            await room.refresh()
            for node in list(room.nodes.values()):
                if room.lacks_promises(node.space):
                    await self._measure(node.key)
                if node.was_short and time.monotonic() > self._survey_after:
                    node.was_short = False
                    await self._relieve(node.key)
            if any(node.space for node in room.nodes.values()):
                entries = await self._accounts.entries(self._audited, _AUDITED_AT_ONCE)
                for entry in entries:
                    await self._checked(entry)
                self._audited = entries[-1].key if len(entries) == _AUDITED_AT_ONCE else None
        except GradwireError as error:
            logger.debug("The store's room was not checked: %s", error)

    async def _relieve(self, key: SessionKey) -> None:
        """Shorten the journals that have stopped growing, so that those in use can be longer."""
        before = set(self._journals)
        journals = self._on_node(key, await self._survey(may_be_old=False))
        idle = [journal for journal in journals if journal in before]
        await self._take_back(idle, sum(journal.nbytes for journal in idle))


def _refusal(nbytes: int, left: int) -> StoreFull:
    return StoreFull(
        f"This session needs {nbytes:,} more bytes of the store to train and take its snapshots, "
        f"and {max(left, 0):,} are left beside what the sessions in it need. "
        "Delete some sessions, or give the store more room."
    )
