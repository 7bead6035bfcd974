"""A history in the store: pages, which each snapshot hands on to the next without rewriting them.

A page is a chunk that its record lists after those of its sections, so release 0.1.0 ignores it.
Its name says what it holds, so the record's list of chunks is the index.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from gradwire_service.sessions.records import tracks
from gradwire_service.sessions.records.full_history import EXACT_POINTS, EXACT_UPDATES, History
from gradwire_service.sessions.records.history import UPDATES
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.store import Chunk, ChunkMissing, Journal, Record, SessionKey, stored

FULL = 8192
"""The exact points in a full page."""
EFFORT = 1024
"""Packing one point takes about as long as going through so many bytes of tensors."""
_PREFIX = "history-"


class Page(NamedTuple):
    chunk: Chunk
    points: int
    """Its exact points. Only the first page may have none, and holds all the stretches."""
    updates: int
    first: int
    last: int
    digest: str
    data: bytes = b""
    """Until it is stored."""

    @classmethod
    def of(cls, history: History) -> "Page":
        extents = np.concatenate([track.extents() for track in history.tracks.values()], axis=1)
        points = sum(track.exact.shape[1] for track in history.tracks.values())
        counts = points, history[UPDATES].exact.shape[1]
        steps = int(extents[tracks.FIRST].min()), int(extents[tracks.LAST].max())
        data = history.to_bytes(level=0 if 0 < points < FULL // 4 else 1)  # Small ones soon merge.
        facts = *counts, *steps, xxh3_64_hexdigest(data)
        name = _PREFIX + ".".join(map(str, (*facts, unique_name())))
        return cls(Chunk(name, len(data)), *facts, data)


async def fetch(journal: Journal, key: SessionKey, pages: Sequence[Page]) -> list[memoryview]:
    """Each one's bytes. Raises `ChunkMissing`."""
    chunks, buffer = [page.chunk for page in pages], memoryview(bytearray(bytes_of(pages)))
    await journal.fetch(key, chunks, buffer)
    found = [data for _, data in stored.chunk_buffers(chunks, buffer)]
    for page, data in zip(pages, found, strict=True):
        if xxh3_64_hexdigest(data) != page.digest:
            raise ChunkMissing(f"{page.chunk.name} is damaged")
    return found


def pages_in(record: Record) -> list[Page]:
    pages = []
    for chunk in record.chunks:
        if chunk.name.startswith(_PREFIX):
            points, updates, first, last, digest, _ = chunk.name.removeprefix(_PREFIX).split(".")
            pages.append(Page(chunk, int(points), int(updates), int(first), int(last), digest))
    return pages


def bytes_of(pages: Sequence[Page]) -> int:
    return sum(page.chunk.size for page in pages)


def paged(history: History) -> list[Page]:
    """Its stretches, and then its exact points in pages that each cover a range of steps."""
    folded = history.changed(lambda track: track.part(0, track.folded.shape[1]))
    exact = history.changed(lambda track: track.part(track.folded.shape[1]))
    parts = [folded, *([exact] if exact.size <= FULL else _cut_into_pages(exact))]
    return [Page.of(part) for part in parts if part.size]


def count_to_fold(pages: Sequence[Page]) -> int:
    """How many of the first pages are old enough to become one page of stretches."""
    updates, points = sum(page.updates for page in pages), sum(page.points for page in pages)
    count = 0
    for place, page in enumerate(pages):
        updates, points = updates - page.updates, points - page.points
        if page.data or (updates < EXACT_UPDATES and points < EXACT_POINTS):
            break
        count = place + 1 if page.points else count
    return count


def _cut_into_pages(history: History) -> list[History]:
    steps = [np.maximum.accumulate(each.exact[tracks.STEP]) for each in history.tracks.values()]
    page_of = np.argsort(np.argsort(np.concatenate(steps), kind="stable")) // FULL
    by_series = np.split(page_of, np.cumsum(list(map(len, steps)))[:-1])
    own = list(zip(history.tracks.items(), by_series, strict=True))
    return [
        History({key: track.part(*np.searchsorted(at, [n, n + 1])) for (key, track), at in own})
        for n in range(page_of.max() + 1)
    ]
