"""Large payloads, on every store."""

import array
import asyncio
from contextlib import suppress

import pytest

from gradwire_service.store import CHUNK_BYTES, Chunk, ChunkMissing, SessionKey, stored
from tests.store.records import KEY, LISTING, event, fetch, noise, snapshot, stage, start

pytestmark = pytest.mark.anyio


async def present(journal, chunks):
    names = []
    for chunk in chunks:
        with suppress(ChunkMissing):
            await fetch(journal, [chunk])
            names.append(chunk.name)
    return names


async def test_chunks_come_back_end_to_end(journal):
    sizes = [CHUNK_BYTES] * 9 + [0, 1, 70_000, *range(65_524, 65_532)]  # Ends around a full read.
    contents = {f"part.{i}": noise(size, i) for i, size in enumerate(sizes)}
    assert await fetch(journal, await stage(journal, **contents)) == b"".join(contents.values())


async def test_typed_memory_is_moved_whole(journal):
    values, into = array.array("d", range(100)), array.array("d", [0] * 100)
    await journal.stage(KEY, [("a", memoryview(values))])
    await journal.fetch(KEY, [Chunk("a", 800)], memoryview(into))
    assert into == values


async def test_more_transfers_than_connections_all_finish(journal):
    contents = [noise(65_536, i) for i in range(100)]
    staged = await asyncio.gather(*(stage(journal, **{f"n{i}": c}) for i, c in enumerate(contents)))
    assert await asyncio.gather(*(fetch(journal, chunks) for chunks in staged)) == contents


async def test_a_taken_name_keeps_its_first_value(journal):
    assert await journal.stage(KEY, [("a", memoryview(b"1"))])
    assert not await journal.stage(KEY, [("a", memoryview(b"2")), ("b", memoryview(b"3"))])
    assert await fetch(journal, [Chunk("a", 1), Chunk("b", 1)]) == b"13"


@pytest.mark.parametrize("chunk", [Chunk("a", 2), Chunk("a", 4), Chunk("b", 3), Chunk("b", 0)])
async def test_a_chunk_that_is_absent_or_of_another_size_is_refused(journal, chunk):
    chunks = (*await stage(journal, a=b"abc"), chunk)
    await stage(journal, SessionKey("bob", "demo"), b=b"abc")
    with pytest.raises(ChunkMissing):
        await journal.create(KEY, snapshot(0, chunks=chunks), LISTING)
    assert await journal.count() == 0
    await start(journal, 1)
    with pytest.raises(ChunkMissing):
        await journal.append(KEY, event(2, chunks=chunks), LISTING, wake=False)
    with pytest.raises(ChunkMissing):
        await journal.compact(KEY, snapshot(1, chunks=chunks))
    with pytest.raises(ChunkMissing):
        await fetch(journal, chunks)
    assert await journal.read(KEY, None) == (1, "c1", 0, snapshot(0), [event(1)])
    await journal.discard(KEY, ["a"])
    assert await present(journal, chunks) == []


async def test_only_committed_chunks_outlive_expiry(journal, store, monkeypatch):
    monkeypatch.setattr(stored, "STAGED_SECONDS", 0.8)
    await start(journal)
    chunks = await stage(journal, kept=b"1", left=b"2")
    await journal.append(KEY, event(1, chunks=chunks[:1]), LISTING, wake=False)
    await stage(journal, kept=b"1")
    await asyncio.sleep(0.85)
    assert await present(journal, chunks) == ["kept"]
    await journal.delete(KEY)
    await journal.sweep()
    assert store.contents() == []


async def test_renewing_keeps_staged_chunks_and_spares_committed_ones(journal, monkeypatch):
    monkeypatch.setattr(stored, "STAGED_SECONDS", 0.4)
    chunks = await stage(journal, kept=b"1", renewed=b"2", left=b"3")
    await journal.create(KEY, snapshot(0, chunks=chunks[:1]), LISTING)
    assert await journal.renew(KEY, ["kept"]) == []
    monkeypatch.setattr(stored, "STAGED_SECONDS", 60)
    assert await journal.renew(KEY, ["renewed", "unknown"]) == ["unknown"]
    await asyncio.sleep(0.45)
    assert await journal.renew(KEY, ["left"]) == ["left"]
    assert await present(journal, chunks) == ["kept", "renewed"]


async def test_discarding_spares_committed_chunks(journal):
    chunks = await stage(journal, kept=b"1", left=b"2")
    await journal.create(KEY, snapshot(0, chunks=chunks[:1]), LISTING)
    await journal.discard(KEY, [])
    await journal.discard(KEY, ["kept", "left", "unknown"])
    assert await present(journal, chunks) == ["kept"]


async def test_a_chunk_stays_exactly_as_long_as_something_needs_it(journal, store):
    chunks = await stage(journal, old=b"1", reused=b"2", first=b"3", twice=b"4", new=b"5")
    old, reused, first, twice, new = chunks
    await journal.create(KEY, snapshot(0, chunks=(old, reused)), LISTING)
    await journal.append(KEY, event(1, chunks=(first, twice)), LISTING, wake=False)
    await journal.append(KEY, event(2), LISTING, wake=False)
    await journal.append(KEY, event(3, chunks=(twice,)), LISTING, wake=False)
    await journal.compact(KEY, snapshot(1, chunks=(reused, twice, new)))
    assert await present(journal, chunks) == ["reused", "twice", "new"]
    await journal.compact(KEY, snapshot(2))
    assert await present(journal, chunks) == ["twice"]
    assert await journal.delete(KEY)
    assert store.contents() == []


@pytest.mark.parametrize("turns", [1, 3, 6, 20])
async def test_a_cancelled_fetch_writes_no_more_once_it_returns(journal, turns):
    chunks = await stage(journal, a=b"1" * (8 << 20), b=b"1" * (8 << 20))
    memory = bytearray(16 << 20)
    fetching = asyncio.create_task(journal.fetch(KEY, chunks, memoryview(memory)))
    for _ in range(turns):
        await asyncio.sleep(0)
    fetching.cancel()
    await asyncio.wait([fetching])
    memory[:] = bytes(len(memory))
    assert b"\0" not in await fetch(journal, chunks)
    assert b"1" not in memory


@pytest.mark.parametrize("turns", [1, 3, 6, 20])
async def test_memory_is_free_for_reuse_once_a_cancelled_stage_returns(journal, turns):
    await fetch(journal, await stage(journal, **dict.fromkeys("abcd", b"warm connections")))
    size = 8 << 20  # More than a socket takes at once.
    memory = bytearray(b"1" * size)
    pieces = [(name, memoryview(memory)) for name in "wx"]
    staging = asyncio.create_task(journal.stage(KEY, pieces))
    for _ in range(turns):
        await asyncio.sleep(0)
    staging.cancel()
    await asyncio.wait([staging])
    memory[:] = b"2" * size
    await asyncio.sleep(0.03)
    chunks = await stage(journal, w=b"1" * size, x=b"1" * size)
    assert b"2" not in await fetch(journal, chunks)
