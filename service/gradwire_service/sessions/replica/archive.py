"""Where a hot copy's history is: in the pages of a record, and then in the events since.

A step stores nothing for its history, since its event holds the numbers already. A snapshot drops
those events, so it first puts their points in a page.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from copy import copy
from itertools import takewhile
from typing import NamedTuple, Self

from gradwire.protocol.errors import LostData
from gradwire_service.sessions.machine import past
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.history import Point
from gradwire_service.sessions.replica.outdated import Outdated
from gradwire_service.sessions.replica.pages import (
    EFFORT,
    FULL,
    Page,
    bytes_of,
    count_to_fold,
    fetch,
    paged,
    pages_in,
)
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.store import ChunkMissing, Journal, Record, SessionKey

logger = logging.getLogger("gradwire")

ALLOWED_BYTES = 32 << 10
"""A history may take this much even when the store has no room to spare."""
_MOST_SMALL_PAGES = 16
_FEWEST_STRETCHES = 16
_ALL_STEPS = 2**63


class Fetched(NamedTuple):
    """A history that has been read from the store. Unpacking it needs no lock."""

    stored: Sequence[memoryview]
    outlined: State | None
    recent: Sequence[tuple[int, str, Point]]
    size: int
    """About how many points it has."""

    async def unpack(self) -> History:
        return await offload(EFFORT * self.size, self._unpack)

    def _unpack(self) -> History:
        parts = list(map(History.from_bytes, self.stored))
        if state := self.outlined:
            parts.append(past.outlined(state.ledger, state.setup.settings.accumulate))
        return History.joined([*parts, History.of(each[1:] for each in self.recent)])


class Archive:
    """Follows the journal with its copy. To read it or to page it, use a `frozen` one."""

    def __init__(self, journal: Journal, key: SessionKey, record: Record, state: State) -> None:
        self._journal, self._key = journal, key
        self._recent: list[tuple[int, str, Point]] = []
        """Each point since the record, after its event's number and its series."""
        self._pages: list[Page] | None
        """None if another replica has taken a snapshot since, whose pages must be looked up."""
        self._head = self._base = record.number
        self.start_from(record, state)

    def start_from(self, record: Record, state: State | None) -> None:
        """The record holds a whole session, which is `state`. With no pages, its outline counts."""
        if record.number >= self._base:
            self.compacted(record.number)
            self._pages = pages_in(record)
            self._outlined = None if self._pages else state and state._replace(loaded=None)

    def add(self, number: int, series: str, point: Point) -> None:
        self._recent.append((number, series, point))

    def compacted(self, number: int) -> None:
        if number > self._base:
            self._base, self._pages, self._outlined = number, None, None
            self._recent = [each for each in self._recent if each[0] > number]

    def frozen(self, head: int) -> Self:
        """A copy that later events leave alone. `head` is the number of the last event so far."""
        frozen = copy(self)
        frozen._head, frozen._recent = head, self._recent.copy()
        return frozen

    async def fetch(self, first: int = 0, last: int = _ALL_STEPS) -> Fetched:
        """At least the points of these steps. Raises `Outdated`."""
        pages = await self._known_pages()
        while True:
            wanted = [page for page in pages if page.first <= last and first <= page.last]
            try:
                return await self._fetch(wanted, with_recent=True)
            except ChunkMissing:  # Usually a new snapshot has just merged it with others.
                tried, pages = pages, await self._look_up()
                if pages == tried:
                    raise LostData(
                        "The store has lost or damaged a part of this session's history. The "
                        "session can go on, and its next snapshot will leave that part out."
                    ) from None

    async def next_pages(self, has_room: Callable[[int], Awaitable[bool]]) -> list[Page]:
        """The pages for a snapshot, which must store those that have `data`.

        Raises `ChunkMissing` or `Outdated`.
        """
        before = await self._known_pages()
        small = list(takewhile(lambda page: 0 < page.points < FULL, reversed(before)))
        kept = len(before) - (len(small) if len(small) >= _MOST_SMALL_PAGES else 0)
        pages = [*before[:kept], *await self._repaged(before[kept:], with_recent=True)]
        if count := count_to_fold(pages):
            pages = [*await self._repaged(pages[:count], History.folded), *pages[count:]]
        growth = bytes_of(pages) - max(bytes_of(before), ALLOWED_BYTES)
        if growth <= 0 or await has_room(growth):
            return pages
        logger.warning(
            "The store or a quota is full, so more of a session's history is folded.",
            extra={"session": self._key.id},
        )
        return await self._repaged(before, _halved, with_recent=True)

    async def pages_for(self, history: History) -> list[Page]:
        """The pages for a restore. A resume mostly cuts the end off, so most are stored already."""
        kept: list[Page] = []
        with suppress(ChunkMissing):
            for page in await self._known_pages():
                start = await (await self._fetch([page], with_recent=False)).unpack()
                if (rest := history.after(start)) is None:
                    break
                kept, history = [*kept, page], rest
        return [*kept, *await offload(EFFORT * history.size, paged, history)]

    async def repair(self) -> None:
        """After `ChunkMissing`. Usually another replica's snapshot has merged some pages.

        If not, leave out those that are lost, or the session could never take a snapshot again.
        """
        tried = self._pages
        if tried != (pages := await self._look_up()):
            return
        lost = []
        for page in pages:
            try:
                await fetch(self._journal, self._key, [page])
            except ChunkMissing:
                lost.append(page)
        if lost and pages == await self._look_up():
            logger.error("The store lost a page of history.", extra={"session": self._key.id})
            self._pages = [page for page in pages if page not in lost]

    async def _repaged(
        self,
        pages: Sequence[Page],
        change: Callable[[History], History] = lambda history: history,
        with_recent: bool = False,
    ) -> list[Page]:
        history = await (await self._fetch(pages, with_recent)).unpack()
        return await offload(EFFORT * history.size, lambda: paged(change(history)))

    async def _fetch(self, pages: Sequence[Page], with_recent: bool) -> Fetched:
        stored = await fetch(self._journal, self._key, pages) if pages else []
        outlined, recent = (self._outlined, self._recent) if with_recent else (None, [])
        size = sum(page.points or FULL for page in pages) + len(recent) + 1024 * bool(outlined)
        return Fetched(stored, outlined, recent, size)

    async def _known_pages(self) -> list[Page]:
        return await self._look_up() if self._pages is None else self._pages

    async def _look_up(self) -> list[Page]:
        """Go by the snapshot that the store has now, unless a restore has come after it."""
        tail = await self._journal.read(self._key, None)
        if not (tail and tail.snapshot and tail.snapshot_number <= self._head <= tail.head_number):
            raise Outdated
        record, state = tail.snapshot, None
        if not pages_in(record):
            image = await offload(
                16 * len(record.header), formats.read, record.header, formats.IMAGES
            )
            state = await offload(1024 * len(image.shapes), State.of, image)
        self.start_from(record, state)
        if self._pages is None:
            raise Outdated
        return self._pages


def _halved(history: History) -> History:
    """With half as many exact points, and half as many stretches."""
    return history.changed(
        lambda track: track.folded_to(
            max(track.folded.shape[1] // 2, _FEWEST_STRETCHES), (track.exact.shape[1] + 1) // 2
        )
    )
