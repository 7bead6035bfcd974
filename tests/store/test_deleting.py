"""Deleting on a condition, on every store."""

import pytest

from tests.store.records import KEY, LISTING, event, fetch, snapshot, stage, start

pytestmark = pytest.mark.anyio


async def test_a_delete_at_a_commit_spares_a_session_that_has_moved_on(journal, store):
    await start(journal, events=1)
    chunks = await stage(journal, a=b"1")
    await journal.append(KEY, event(2, chunks=chunks), LISTING, wake=False)
    for stale in ("c1", "other", ""):
        assert not await journal.delete(KEY, stale)
    assert await journal.latest(KEY) == (2, "c2", b"summary")
    assert (await fetch(journal, chunks), await journal.count()) == (b"1", 1)
    assert await journal.delete(KEY, "c2")
    assert not await journal.delete(KEY, "c2")
    assert await journal.latest(KEY) is None
    assert store.contents() == []


async def test_given_its_number_a_commit_may_have_been_followed(journal):
    await start(journal, events=3)
    await journal.compact(KEY, snapshot(2))
    assert not await journal.delete(KEY, "c1", 1)
    assert await journal.delete(KEY, "c2", 2)
    await journal.create(KEY, snapshot(2, commit="new"), LISTING)
    assert not await journal.delete(KEY, "c2", 2)
    assert await journal.head(KEY) == "new"


async def test_a_session_that_has_lost_its_records_can_be_deleted_on_condition(journal, store):
    await start(journal, events=1)
    store.lose_record(0)
    store.lose_record(1)
    latest = await journal.latest(KEY)
    assert await journal.delete(KEY, latest.commit, latest.number)
    assert store.contents() == []
