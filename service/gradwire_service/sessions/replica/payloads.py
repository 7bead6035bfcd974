"""The arrays beside a record: small ones ride inside it, and large ones go ahead as chunks."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

import numpy as np
from xxhash import xxh3_64_hexdigest

from gradwire.protocol import buffers
from gradwire.protocol.errors import Conflict, StoreFull
from gradwire.protocol.layout import Array
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Image, Section
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.sessions.replica.pages import Page
from gradwire_service.sessions.replica.renewals import Renewal, remove_soon
from gradwire_service.sessions.replica.room.footprints import in_store
from gradwire_service.sessions.replica.room.space import Room
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.store import (
    CHUNK_BYTES,
    INLINE_BYTES,
    Chunk,
    ChunkMissing,
    Journal,
    Record,
    SessionKey,
    stored,
)

Pieces = list[tuple[str, memoryview]]

_STAGED_AT_ONCE = 2


def cut(name: str, data: memoryview) -> Pieces:
    starts = range(0, len(data), CHUNK_BYTES)
    return [(f"{name}.{n}", data[start : start + CHUNK_BYTES]) for n, start in enumerate(starts)]


def chunks_of(pieces: Pieces) -> list[Chunk]:
    return [Chunk(name, len(data)) for name, data in pieces]


class Payload:
    """Sections on their way to the store. Used in `async with`, it removes them if uncommitted.

    Its chunks do not expire while it is open. Given a `room`, it holds back the chunks that
    the store has no spare room for, until `send_held`.
    """

    def __init__(self, journal: Journal, key: SessionKey, room: Room | None = None) -> None:
        self._journal, self._key, self._room = journal, key, room
        self.sections: list[Section] = []
        self.inline = b""
        self.section_chunks: list[Chunk] = []
        self._page_chunks: list[Chunk] = []
        self.is_open = True
        self.is_sent_in_parts = False
        """If so, only a new upload by its caller can replace a chunk that the store has dropped."""
        self.staged_bytes = 0
        self._held: Pieces = []
        self._own: list[str] = []
        self._has_parts = False
        self._kept: set[str] = set()
        self._staging: list[asyncio.Task[None]] = []
        self._renewing: Renewal | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.withdraw()

    @property
    def chunks(self) -> list[Chunk]:
        return self.section_chunks + self._page_chunks

    @property
    def held_bytes(self) -> int:
        return sum(len(data) for _, data in self._held)

    @property
    def fingerprint(self) -> str:
        return "".join([section.digest for section in self.sections])

    def close(self) -> None:
        """Leave the chunks as they are. They expire, unless committed or kept elsewhere."""
        self.is_open = False
        self._held.clear()
        if self._renewing:
            self._renewing.cancel()

    async def withdraw(self) -> None:
        was_open = self.is_open
        self.close()
        if was_open and self._own:
            await asyncio.gather(*self._staging, return_exceptions=True)
            discard = partial(self._journal.discard, self._key, self._own)
            # A resent part has the same chunk names, so a late try could remove its chunks.
            await remove_soon(discard, 0 if self._has_parts else stored.STAGED_SECONDS)

    def keep(self, names: Iterable[str]) -> None:
        """Keep these chunks from expiring, whichever replica has staged them or will."""
        self._kept.update(names)
        if self.is_open and not self._renewing:
            self._renewing = Renewal(self._renew, stored.STAGED_SECONDS)

    async def add(self, arrays: Mapping[str, Array]) -> None:
        """The arrays must stay as they are until the payload is committed or withdrawn."""
        for name, array in arrays.items():
            if len(self.inline) + len(data := buffers.as_bytes(array)) <= INLINE_BYTES:
                self.inline += data
                self.sections.append(Section(name, len(data), xxh3_64_hexdigest(data), 0))
            else:
                self._start(pieces := cut(unique_name(), data), None)
                self.enter(name, await offload(len(data), xxh3_64_hexdigest, data), pieces)

    async def hold(self, name: str, data: memoryview) -> None:
        """Stage a chunk that another payload's record may commit."""
        self._start([(name, data)], None)
        await self.staged()

    def attach(self, pages: Sequence[Page]) -> None:
        """Add a history. Some of its pages may be in the store already."""
        if new := [(page.chunk.name, memoryview(page.data)) for page in pages if page.data]:
            self._start(new, None)
        self._page_chunks = [page.chunk for page in pages]
        self.staged_bytes += sum(page.chunk.size for page in pages if not page.data)

    def stage(self, pieces: Pieces, when_held: Callable[["Payload"], None]) -> None:
        """Start writing the chunks of one part, while the caller goes on receiving or computing."""
        self._has_parts = True
        self._start(pieces, when_held)

    def enter(self, name: str, digest: str, pieces: Pieces) -> None:
        """Add a section whose chunks are being staged."""
        self.sections.append(Section(name, sum(len(d) for _, d in pieces), digest, len(pieces)))
        self.section_chunks += chunks_of(pieces)
        self.keep(name for name, _ in pieces)

    def forget_sections(self) -> None:
        """So that they can be entered again. Their chunks stay staged."""
        self.sections, self.section_chunks, self.inline = [], [], b""

    async def staged(self) -> None:
        """Wait until each chunk is in the store, or held back."""
        for task in self._staging:
            await task

    async def keep_pace(self) -> None:
        """Wait until the store has all but the latest chunks, so a slow link slows the caller."""
        if len(self._staging) > _STAGED_AT_ONCE and not self._staging[-1 - _STAGED_AT_ONCE].done():
            await asyncio.wait([self._staging[-1 - _STAGED_AT_ONCE]])

    async def send_held(self) -> None:
        if held := list(self._held):
            # As a task, so that `withdraw` waits for it. A failure leaves the chunks held.
            self._staging.append(task := asyncio.create_task(self._write(held)))
            try:
                await task
            finally:
                self._staging.remove(task)
            del self._held[: len(held)]

    async def snapshot(
        self,
        number: int,
        commit: str,
        image: Image,
        arrays: Mapping[str, Array],
        kept: Sequence[Chunk] = (),
    ) -> Record:
        """Stage these arrays too, and return the record that would commit a whole session.

        It also lists the chunks in `kept`, which are in the store already.
        """
        await self.add(arrays)
        await self.staged()
        image.sections = self.sections
        return Record(number, commit, "", formats.write(image), self.inline, (*self.chunks, *kept))

    def _start(self, pieces: Pieces, when_held: Callable[["Payload"], None] | None) -> None:
        self._own += (names := [name for name, _ in pieces])
        self.keep(names)
        self._staging.append(task := asyncio.create_task(self._stage(pieces, when_held)))
        task.add_done_callback(_mark_seen)

    async def _stage(self, pieces: Pieces, when_held: Callable[["Payload"], None] | None) -> None:
        if self._room is None:
            return await self._write(pieces)
        with suppress(StoreFull):
            if await self._room.take(self._key, in_store(sum(len(data) for _, data in pieces))):
                return await self._write(pieces)
        if self.is_open:
            self._held += pieces
            if when_held:
                when_held(self)
        return None

    async def _renew(self) -> None:
        await self._journal.renew(self._key, list(self._kept))

    async def _write(self, pieces: Pieces) -> None:
        all_new = await self._journal.stage(self._key, pieces)
        self.staged_bytes += sum(len(data) for _, data in pieces)
        if all_new:
            return
        for name, data in pieces:  # A resend stored these first, so check that it agrees.
            first = bytearray(len(data))
            await self._journal.fetch(self._key, [Chunk(name, len(data))], memoryview(first))
            if first != data:
                raise Conflict("A part was sent twice with other values. Use a new upload id.")


def _mark_seen(task: asyncio.Task[None]) -> None:
    """Keep asyncio from logging the failure of an upload that nobody is waiting for any more."""
    if not task.cancelled():
        task.exception()


async def read_sections(
    journal: Journal,
    key: SessionKey,
    record: Record,
    sections: Sequence[Section],
    places: Mapping[str, Array] = {},
) -> dict[str, Array]:
    """Each section's bytes, read into its place if it has one. Raises `ChunkMissing`."""
    found, inline, chunks = {}, memoryview(record.inline), record.chunks
    for section in sections:
        name, size = section.name, section.size
        found[name] = places[name].view(np.uint8) if name in places else buffers.empty(size)
        into = found[name].data
        if section.chunks:
            await journal.fetch(key, chunks[: section.chunks], into)
            chunks = chunks[section.chunks :]
        else:
            into[:], inline = inline[:size], inline[size:]
        if await offload(size, xxh3_64_hexdigest, into) != section.digest:
            raise ChunkMissing(f"{name} of record {record.number} is damaged")
    return found
