"""Charges and holds, on every store."""

import asyncio

import pytest

from gradwire_service.store import Charge, SessionKey, Usage, stored
from tests.store.records import KEY, noise, stage, start

pytestmark = pytest.mark.anyio

NEW = SessionKey("ann", "new")
LARGE = 5 << 40


async def test_a_names_charges_add_up_and_go_with_their_sessions(journal, store):
    charges = journal.accounts.charges
    keys = [KEY, NEW, SessionKey("an", "n"), SessionKey("ann2", "a"), SessionKey("ann.", "a")]
    for key in keys:
        await start(journal, key=key)
    assert await charges.usage("ann") == Usage(2, 0, 2)
    for key in [*keys, SessionKey("ann", "absent")]:
        await charges.put(key, Charge(LARGE, 4, "c0"), 4)
    await charges.put(KEY, Charge(7, 5, "c0"), 5)
    await charges.put(KEY, Charge(9, 4, "c0"), 4)  # A slower process's.
    assert await charges.read([KEY, SessionKey("ann", "absent")]) == [Charge(7, 5, "c0"), None]
    assert await charges.usage("ann") == Usage(2, LARGE + 7, 0)
    await journal.delete(NEW)
    assert await charges.usage("ann") == Usage(1, 7, 0)
    for key in keys:
        await journal.delete(key)
    assert store.contents() == []


async def test_of_racing_holds_only_those_that_fit_are_granted(journal, store, connect):
    both = [journal.accounts.charges, (await connect(store.url)).accounts.charges]
    for owner, bounds in ("ann", (3, None)), ("bob", (None, 3 * LARGE)):
        holds = [
            both[n % 2].hold(SessionKey(owner, f"s{n}"), f"{owner}{n}", LARGE, *bounds)
            for n in range(12)
        ]
        assert sum(verdict.is_granted for verdict in await asyncio.gather(*holds)) == 3
        assert await both[0].usage(owner) == Usage(3, 3 * LARGE, 0)


async def test_a_session_counts_once_at_its_largest_until_its_holds_go(journal, store, monkeypatch):
    charges = journal.accounts.charges
    await start(journal)
    await charges.put(KEY, Charge(10, 0, "c0"), 0)
    assert await charges.hold(KEY, "a", 16, 0, 15) == (False, Usage(1, 10, 0), 0, 6)
    assert (await charges.hold(KEY, "a", 15, 0, 15)).is_granted
    assert (await charges.hold(NEW, "b", 5, 2, 20)).is_granted
    assert await charges.hold(NEW, "c", 5, 0, 0) == (True, Usage(2, 20, 0), 0, 0)
    await charges.release("a")
    await charges.release("b")
    assert await charges.usage("ann") == Usage(2, 15, 0)
    monkeypatch.setattr(stored, "CLAIM_SECONDS", 0.01)
    await charges.hold(NEW, "c", 5)
    await asyncio.sleep(0.02)
    assert await charges.usage("ann") == Usage(1, 10, 0)
    await charges.release("a")
    await journal.delete(KEY)
    assert store.contents() == []


async def test_the_stores_fullness_follows_what_it_holds(journal, store, connect):
    before = await journal.accounts.fullness()
    await stage(journal, **{f"c{n}": noise(1_000_000) for n in range(8)})
    after = await journal.accounts.fullness()
    assert after.used - before.used > 6_000_000
    if store.url:
        assert after.cap is None
        capped = await connect(f"{store.url}{'&' if '?' in store.url else '?'}maxmemory={LARGE}")
        assert (await capped.accounts.fullness()).cap == LARGE * len(store._clients)
    else:
        assert after.cap > after.used
