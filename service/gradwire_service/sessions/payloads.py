"""The arrays beside a record: small ones ride inside it, and large ones go ahead as chunks."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

import numpy as np
from xxhash import xxh3_64_hexdigest

from gradwire.protocol import buffers
from gradwire.protocol.errors import Conflict, GradwireError
from gradwire.protocol.layout import Array
from gradwire_service.sessions.events import Image, Section, encode
from gradwire_service.sessions.names import unique_name
from gradwire_service.sessions.threads import offload
from gradwire_service.store import (
    CHUNK_BYTES,
    INLINE_BYTES,
    Chunk,
    ChunkMissing,
    Journal,
    Record,
    SessionKey,
)

Pieces = list[tuple[str, memoryview]]


def cut(name: str, data: memoryview) -> Pieces:
    starts = range(0, len(data), CHUNK_BYTES)
    return [(f"{name}.{n}", data[start : start + CHUNK_BYTES]) for n, start in enumerate(starts)]


def chunks_of(pieces: Pieces) -> list[Chunk]:
    return [Chunk(name, len(data)) for name, data in pieces]


class Payload:
    """Sections on their way to the store. Used in `async with`, it removes them if uncommitted."""

    def __init__(self, journal: Journal, key: SessionKey, overdraw: bool = False) -> None:
        self._journal, self._key, self._overdraw = journal, key, overdraw
        self.sections: list[Section] = []
        self.inline = b""
        self.chunks: list[Chunk] = []
        self.committed = False
        self._staged: list[str] = []
        self._staging: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.withdraw()

    async def withdraw(self) -> None:
        if self._staged and not self.committed:
            await asyncio.gather(*self._staging, return_exceptions=True)
            with suppress(GradwireError):  # Then they expire.
                await self._journal.discard(self._key, self._staged)

    async def add(self, sections: Mapping[str, memoryview]) -> None:
        """The memory must stay as it is until `staged` returns."""
        for name, data in sections.items():
            if len(self.inline) + len(data) <= INLINE_BYTES:
                self.inline += data
                self.sections.append(Section(name, len(data), xxh3_64_hexdigest(data), 0))
            else:
                self.stage(pieces := cut(unique_name(), data))
                self.enter(name, await offload(len(data), xxh3_64_hexdigest, data), pieces)

    def stage(self, pieces: Pieces) -> None:
        """Start writing chunks, while the caller goes on receiving or computing."""
        self._staged += [name for name, _ in pieces]
        self._staging.append(task := asyncio.create_task(self._stage(pieces)))
        task.add_done_callback(_mark_seen)

    def enter(self, name: str, digest: str, pieces: Pieces) -> None:
        """Add a section whose chunks are being staged."""
        self.sections.append(Section(name, sum(len(d) for _, d in pieces), digest, len(pieces)))
        self.chunks += chunks_of(pieces)

    async def staged(self) -> None:
        for task in self._staging:
            await task

    async def snapshot(
        self, number: int, commit: str, image: Image, sections: Mapping[str, memoryview]
    ) -> Record:
        """Stage a whole session's arrays, and return the record that would commit them."""
        await self.add(sections)
        await self.staged()
        image.sections = self.sections
        return Record(number, commit, "", encode(image), self.inline, tuple(self.chunks))

    async def _stage(self, pieces: Pieces) -> None:
        if await self._journal.stage(self._key, pieces, overdraw=self._overdraw):
            return
        for name, data in pieces:  # A resend came first. It must have held the same.
            stored = bytearray(len(data))
            await self._journal.fetch(self._key, [Chunk(name, len(data))], memoryview(stored))
            if stored != data:
                raise Conflict("A part was sent twice with other values. Use a new upload id.")


def _mark_seen(task: asyncio.Task[None]) -> None:
    """An abandoned upload's failure concerns nobody, and must not be logged as unheard."""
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
