"""Promises and claims, on every store."""

import asyncio

import pytest

from gradwire_service.store import Entry, Promise, SessionKey, stored
from tests.store.records import KEY, LISTING, event, noise, snapshot, stage, start

pytestmark = pytest.mark.anyio

KEYS = [SessionKey("", "b"), KEY, *(SessionKey("bob", f"s{number}") for number in range(6))]


@pytest.fixture
async def journal(store, connect):
    """On a store that has a cap."""
    cap = f"{'&' if '?' in store.url else '?'}maxmemory={1 << 30}" if store.url else ""
    journal = await connect(store.url and store.url + cap)
    assert (await journal.accounts.space(KEY)).owed == 0
    return journal


async def test_each_node_adds_up_the_promises_of_its_own_sessions(journal, store):
    accounts = journal.accounts
    for number, key in enumerate(KEYS, 1):
        await start(journal, key=key)
        assert (await accounts.space(key)).unpromised == 1
        await accounts.promise(key, Promise(1 << 40, 1, 0, "c0"))
        await accounts.promise(key, Promise(100 * number, 7, 50, "c0"))
    await accounts.promise(SessionKey("ann", "absent"), Promise(9999, 1, 0, "c0"))
    await journal.delete(KEYS[-1])
    for key in KEYS:
        space, node = await accounts.space(key), accounts.node_of(key)
        here = [n for n, other in enumerate(KEYS[:-1], 1) if accounts.node_of(other) == node]
        assert space.owed == sum(100 * number - 50 + 7 for number in here)
        assert (space.largest, space.unpromised) == (700, 0)
    for key in KEYS:
        await journal.delete(key)
    assert store.contents() == []


async def test_claims_keep_their_order_and_expire(journal, store, monkeypatch):
    accounts = journal.accounts
    for name in ("z", "a", "m", "z"):
        await accounts.claim(KEY, name, 5 << 32)
    await accounts.release("a")
    assert list((await accounts.space(KEY)).claims.items()) == [("z", 5 << 32), ("m", 5 << 32)]
    monkeypatch.setattr(stored, "CLAIM_SECONDS", 0.05)
    await accounts.claim(KEY, "m", 1)
    await accounts.release("z")
    await asyncio.sleep(0.06)
    assert (await accounts.space(KEY)).claims == {}
    await accounts.release("z")
    assert store.contents() == []


async def test_entries_show_every_session_with_its_snapshot_and_journal(journal):
    accounts, promise = journal.accounts, Promise(3, 2, 1, "c0")
    for key in KEYS:
        await start(journal, 2, key)
    await accounts.promise(KEY, promise)
    await journal.compact(KEY, snapshot(1))
    entries = []
    while page := await accounts.entries(entries[-1].key if entries else None, 3):
        entries += page
    assert entries.pop(1) == Entry(KEY, promise, "c1", 1)
    assert entries == [Entry(key, None, "c0", 2) for key in KEYS if key != KEY]


async def test_a_sessions_size_counts_what_is_committed(journal):
    await start(journal)
    chunks = await stage(journal, kept=noise(100_000), staged=noise(50_000))
    await journal.append(KEY, event(1, inline=noise(20_000), chunks=chunks[:1]), LISTING, False)
    assert 120_000 < await journal.accounts.size(KEY) < 121_000
