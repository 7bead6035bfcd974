"""Listing, counting and expiry, on every store."""

import asyncio

import pytest

from gradwire_service.store import SLICES, Listing, SessionKey
from tests.store.records import KEY, LISTING, event, snapshot, stage, start

pytestmark = pytest.mark.anyio

BRIEF, LONG = Listing(b"brief", 0.001), Listing(b"long", 1e300)


async def ids(journal, owner="ann", after="", limit=1000):
    return [id for id, _ in await journal.summaries(owner, after, limit)]


async def test_each_owner_pages_through_only_their_own_sessions(journal):
    for owner in ("", "ann", "ann.b", "anna"):
        for id in ("b", "a.1", "Z", "a", "_"):
            await start(journal, key=SessionKey(owner, id), listing=Listing(owner.encode(), None))
    assert await journal.count() == 20
    assert await journal.summaries("", "", 2) == [("Z", b""), ("_", b"")]
    assert await journal.summaries("ann", "_", 2) == [("a", b"ann"), ("a.1", b"ann")]
    assert await ids(journal, after="a.1") == ["b"]
    assert await ids(journal, "an") == []


async def test_all_owners_are_listed_in_one_order_and_slices_are_not(journal):
    assert await journal.owners() == []
    owners = ["", "-x", "0", "Ann", "ann", "ann.b", "ann0", "anna"]
    for owner in (*owners, SLICES):
        for id in ("a", "z"):
            await start(journal, key=SessionKey(owner, id))
    assert await journal.owners() == owners


async def test_the_summary_is_that_of_the_last_commit(journal):
    await start(journal)
    await journal.append(KEY, event(1), Listing(b"won", None), wake=False)
    await journal.append(KEY, event(1, commit="rival"), Listing(b"lost", None), wake=False)
    assert await journal.summaries("ann", "", 10) == [("demo", b"won")]


async def test_pages_are_full_and_sweeps_complete_among_many_expired_sessions(journal):
    names = [f"{number:03}" for number in range(240)]
    for name in names:
        listing = BRIEF if int(name) % 2 else LONG
        await start(journal, key=SessionKey("ann", name), listing=listing)
    await asyncio.sleep(0.01)
    assert await ids(journal, limit=110) == names[::2][:110]
    await journal.sweep()
    assert await journal.count() == 120


async def test_an_expired_session_counts_as_deleted(journal):
    await start(journal, listing=BRIEF)
    await asyncio.sleep(0.01)
    assert await journal.read(KEY, None) is None
    assert not await journal.append(KEY, event(1), LISTING, wake=False)
    assert await journal.count() == 0
    assert await ids(journal) == []
    assert not await journal.delete(KEY)


async def test_the_id_of_an_expired_session_can_be_used_again(journal, store):
    await start(journal)
    chunks = await stage(journal, a=b"1")
    await journal.append(KEY, event(1, chunks=chunks), Listing(b"", 0.1), wake=False)
    await asyncio.sleep(0.11)
    assert await journal.create(KEY, snapshot(0, commit="new"), LISTING)
    await journal.sweep()
    assert await journal.read(KEY, 0) == (0, "new", 0, None, [])
    await journal.delete(KEY)
    assert store.contents() == []


@pytest.mark.parametrize("first", [LISTING, LONG])
async def test_expiry_leaves_nothing_behind(journal, store, first):
    await journal.create(KEY, snapshot(0, chunks=await stage(journal, a=b"1")), first)
    last = event(1, chunks=await stage(journal, b=b"2"))
    await journal.append(KEY, last, Listing(b"", 0.1), wake=False)
    await asyncio.sleep(0.12)
    await journal.sweep()
    assert store.contents() == []


@pytest.mark.slow
async def test_each_commit_puts_expiry_off(journal, store):
    listing, lifted = Listing(b"", 1), SessionKey("ann", "lifted")
    await start(journal, listing=listing)
    await start(journal, key=lifted, listing=listing)
    assert await journal.append(lifted, event(1), LISTING, wake=False)
    for number in range(1, 7):
        await asyncio.sleep(0.2)
        await journal.sweep()
        assert await journal.append(KEY, event(number), listing, wake=False)
    assert await journal.delete(lifted)
    await asyncio.sleep(1.05)
    await journal.sweep()
    assert store.contents() == []


async def test_racing_creations_and_deletions_leave_the_list_true(journal, store, connect):
    other = await connect(store.url)

    async def after(turns, call):
        for _ in range(turns):
            await journal.ping()
        await call

    for race in range(24):
        creating = journal.create(KEY, snapshot(0, commit=f"c{race}"), LISTING)
        await asyncio.gather(after(race % 4, creating), after(race % 3, other.delete(KEY)))
        live = await journal.read(KEY, 0) is not None
        assert (await ids(journal), await journal.count()) == (["demo"] * live, live)
