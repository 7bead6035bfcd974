"""Appending, reading and compacting, on every store."""

import asyncio

import msgspec
import pytest

from gradwire.protocol.errors import GradwireError, LostData, Unavailable
from gradwire_service.store import INLINE_BYTES, Chunk, SessionKey, Tail, stored
from tests.store.records import KEY, LISTING, event, next_news, noise, snapshot, start

pytestmark = pytest.mark.anyio


async def test_a_journal_reads_back_as_its_snapshot_and_records(journal):
    first = event(1, header=b"\x00\xff\r\n", inline=noise(INLINE_BYTES))
    await start(journal)
    assert await journal.append(KEY, first, LISTING, wake=False)
    assert await journal.append(KEY, event(2), LISTING, wake=False)
    assert await journal.read(KEY, None) == Tail(2, "c2", 0, snapshot(0), [first, event(2)])
    assert await journal.read(KEY, 0) == Tail(2, "c2", 0, None, [first, event(2)])
    assert await journal.read(KEY, 1) == Tail(2, "c2", 0, None, [event(2)])
    assert await journal.read(KEY, 2) == Tail(2, "c2", 0, None, [])


async def test_a_reader_ahead_of_the_store_starts_again_from_the_snapshot(journal):
    await start(journal, 1)
    assert await journal.read(KEY, 5) == Tail(1, "c1", 0, snapshot(0), [event(1)])


async def test_a_journal_may_start_at_any_number(journal):
    number = 10**12
    assert await journal.create(KEY, snapshot(number), LISTING)
    assert await journal.append(KEY, event(number + 1), LISTING, wake=False)
    assert (await journal.read(KEY, number)).records == [event(number + 1)]
    assert await journal.compact(KEY, snapshot(number + 1))


async def test_a_missing_session_stays_missing(journal, store):
    assert await journal.read(KEY, None) is None
    assert not await journal.append(KEY, event(1), LISTING, wake=True)
    assert not await journal.compact(KEY, snapshot(0))
    assert not await journal.delete(KEY)
    assert store.contents() == []


async def test_creating_again_changes_nothing(journal):
    await start(journal, 1)
    assert await journal.create(KEY, snapshot(0), LISTING)
    assert not await journal.create(KEY, snapshot(0, commit="other"), LISTING)
    assert await journal.read(KEY, None) == Tail(1, "c1", 0, snapshot(0), [event(1)])


async def test_a_resent_record_counts_once(journal):
    await start(journal, 2)
    assert await journal.append(KEY, event(1), LISTING, wake=False)
    assert await journal.append(KEY, event(2), LISTING, wake=False)
    assert (await journal.read(KEY, 0)).records == [event(1), event(2)]


async def test_the_right_number_on_another_history_is_refused(journal):
    await start(journal, 1)
    assert not await journal.append(KEY, event(2, parent="elsewhere"), LISTING, wake=False)
    assert not await journal.append(KEY, event(1, commit="rival"), LISTING, wake=False)
    assert await journal.read(KEY, 0) == Tail(1, "c1", 0, None, [event(1)])


async def test_one_of_many_racers_wins(journal, store, connect):
    journals = [journal, await connect(store.url)] * 10
    await start(journal)
    won = await asyncio.gather(
        *(j.append(KEY, event(1, commit=f"r{i}"), LISTING, False) for i, j in enumerate(journals))
    )
    assert sum(won) == 1
    assert (await journal.read(KEY, 1)).head_commit == f"r{won.index(True)}"


async def test_a_cancelled_call_does_not_hand_its_reply_to_the_next(journal):
    other = SessionKey("ann", "other")
    await start(journal, 1)
    await start(journal, 2, other)
    reads = [asyncio.create_task(journal.read(key, 0)) for key in (KEY, other) * 10]
    await asyncio.sleep(0)
    for read in reads[::2]:
        read.cancel()
    assert [(await read).head_number for read in reads[1::2]] == [2] * 10


async def test_a_long_journal_takes_several_reads(journal):
    await start(journal)
    written = [event(n, inline=noise(INLINE_BYTES, n)) for n in range(1, 101)]
    for record in written:
        await journal.append(KEY, record, LISTING, wake=False)
    first = (await journal.read(KEY, None)).records
    assert 0 < len(first) < 100
    assert first + (await journal.read(KEY, len(first))).records == written


async def test_a_snapshot_replaces_the_records_that_it_covers(journal):
    await start(journal, 3)
    assert await journal.compact(KEY, snapshot(2))
    assert await journal.read(KEY, 1) == Tail(3, "c3", 2, snapshot(2), [event(3)])
    assert await journal.read(KEY, 2) == Tail(3, "c3", 2, None, [event(3)])
    assert await journal.append(KEY, event(2), LISTING, wake=False)
    assert await journal.append(KEY, event(4), LISTING, wake=False)


async def test_a_snapshot_is_taken_only_of_what_the_journal_holds(journal):
    await start(journal, 3)
    assert await journal.compact(KEY, snapshot(2))
    assert await journal.compact(KEY, snapshot(2))
    assert not await journal.compact(KEY, snapshot(2, header=b"a rival's"))
    assert not await journal.compact(KEY, snapshot(1))
    assert not await journal.compact(KEY, snapshot(3, commit="elsewhere"))
    assert not await journal.compact(KEY, snapshot(4))
    assert await journal.read(KEY, None) == Tail(3, "c3", 2, snapshot(2), [event(3)])


@pytest.mark.parametrize("number", [0, 1, 2])
async def test_a_lost_record_is_reported_and_the_session_can_be_deleted(journal, store, number):
    await start(journal, 2)
    store.lose_record(number)
    with pytest.raises(LostData, match="demo"):
        tail = await journal.read(KEY, None)
        await journal.read(KEY, tail.records[-1].number)
    assert await journal.delete(KEY)
    assert store.contents() == []


async def test_a_damaged_record_is_reported(journal, store):
    await start(journal, 1)
    store.overwrite_record(1, stored.encode(event(1))[:-4])
    with pytest.raises(LostData):
        await journal.read(KEY, 0)


async def test_a_record_in_a_newer_format_is_refused(journal, store):
    await start(journal, 1)
    store.overwrite_record(1, msgspec.msgpack.encode([2, {"another": "shape"}]))
    with pytest.raises(GradwireError, match=r"format 2.*upgrade"):
        await journal.read(KEY, 0)


async def test_the_bytes_of_a_record_are_fixed():
    record = event(1, header=b"h", inline=b"i", chunks=(Chunk("a", 2),))
    assert (
        stored.encode(record) == b"\x92\x01\x96\x01\xa2c1\xa2c0\xc4\x01h\xc4\x01i\x91\x92\xa1a\x02"
    )


async def test_other_processes_hear_of_waking_commits_and_of_deletions(journal, store, connect):
    async def own_news(listener):
        """A cluster may still be passing on what earlier tests published."""
        while (key := await next_news(listener)) not in (quiet, loud, anonymous):
            pass
        return key

    quiet, loud = SessionKey("ann", "quiet"), SessionKey("ann", "loud")
    anonymous = SessionKey("", "a.b_c-d")
    listeners = [await connect(store.url), await connect(store.url)]
    await start(journal, 1, quiet)
    await start(journal, 0, anonymous)
    await start(journal, 0, loud)
    await journal.append(loud, event(1), LISTING, wake=True)
    assert [await own_news(listener) for listener in listeners] == [loud, loud]
    await journal.delete(anonymous)
    assert [await own_news(listener) for listener in listeners] == [anonymous, anonymous]
    await listeners[0].delete(quiet)
    assert await own_news(journal) == quiet  # It has not heard its own.


async def test_a_closed_journal_is_unavailable(journal):
    await journal.ping()
    await journal.close()
    with pytest.raises(Unavailable):
        await journal.ping()
