"""Failovers and slot migrations in mid-run."""

import asyncio
from functools import partial

import pytest

from gradwire.protocol.errors import Unavailable
from gradwire_service.store import SessionKey
from gradwire_service.store.redis import keys as names
from tests.store.records import (
    KEY,
    LISTING,
    event,
    fetch,
    next_news,
    snapshot,
    stage,
    start,
    until_available,
)
from tests.support.redis_servers import DURABLE, Cluster, SentinelGroup, wait_until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SLOT = "{ann:demo}"


@pytest.fixture(scope="module", params=["redis-server", "redis-server-8", "valkey-server"])
def any_cluster(request):
    with Cluster(*DURABLE, program=request.param) as cluster:
        yield cluster


@pytest.fixture
def cluster(any_cluster):
    for node in any_cluster.nodes:
        node.client().flushall()
    return any_cluster


def chunk_names(cluster):
    keys = [key for node in cluster.nodes for key in node.client().keys("*:chunk:*")]
    return sorted(key.decode().rpartition(":")[2] for key in keys)


async def step(journal, number):
    chunks = await stage(journal, **{f"g{number}": b"gradient %d" % number})
    assert await journal.append(KEY, event(number, chunks=chunks), LISTING, wake=False)
    return chunks


@pytest.mark.parametrize("kill", [True, False])
async def test_journals_follow_a_sentinel_failover(connect, kill):
    with SentinelGroup() as group:
        journal, other = await connect(group.url), await connect(group.url)
        await start(journal)
        chunks = await step(journal, 1)
        group.catch_up()
        await asyncio.to_thread(group.fail_over, kill)
        assert [await next_news(journal), await next_news(other)] == [None, None]
        assert await journal.append(KEY, event(2), LISTING, wake=True)
        assert group.primary.client().hget("gradwire:{ann:demo}", "commit") == b"c2"
        assert await next_news(other) == KEY
        assert await fetch(other, chunks) == b"gradient 1"


async def test_the_primary_serves_on_while_the_sentinels_are_down(connect):
    with SentinelGroup() as group:
        journal = await connect(group.url)
        await start(journal)
        group.sentinel.kill()
        group.primary.client().client_kill_filter(_type="normal")
        assert await fetch(journal, await step(journal, 1)) == b"gradient 1"


def test_slots_are_the_clusters_own(cluster):
    server = cluster.nodes[0].client()
    unowned = names.session(SessionKey("", "a"))
    for name in (unowned, names.chunk(KEY, "g1"), names.SESSIONS, names.channel(0)):
        assert names.slot(name) == server.execute_command("CLUSTER", "KEYSLOT", name)


async def test_migrations_in_mid_run_lose_nothing(cluster, connect):
    journal = await connect(cluster.url)
    await start(journal)

    def migrate():
        for slot in [SLOT, "{index}"] * 4:
            cluster.migrate_slot_of(slot)

    migrating, number = asyncio.create_task(asyncio.to_thread(migrate)), 0
    while not migrating.done():
        number += 1
        chunks = await until_available(partial(step, journal, number))
        assert await fetch(journal, chunks) == b"gradient %d" % number
        assert await until_available(partial(journal.compact, KEY, snapshot(number - 1)))
        assert await until_available(journal.count) == 1
    await migrating
    assert chunk_names(cluster) == [f"g{number}"]


@pytest.mark.parametrize("moved", range(6))
@pytest.mark.parametrize("removal", ["compact", "delete"])
async def test_a_half_moved_session_is_readable_and_leaks_no_chunks(
    cluster, connect, removal, moved
):
    journal = await connect(cluster.url)
    await start(journal)
    chunks = [chunk for number in range(1, 5) for chunk in await step(journal, number)]
    migration = cluster.migration_of(SLOT)
    for _ in range(1 + moved):
        next(migration)
    assert (await journal.read(KEY, None)).head_number == 4
    assert await fetch(journal, chunks) == b"gradient 1gradient 2gradient 3gradient 4"
    remove = partial(journal.compact, KEY, snapshot(4))
    remove = partial(journal.delete, KEY) if removal == "delete" else remove
    removing = asyncio.create_task(until_available(remove))
    await asyncio.wait([removing], timeout=0.05)
    list(migration)
    assert await removing
    assert chunk_names(cluster) == []


async def test_a_cluster_serves_again_when_a_dead_node_is_back(cluster, connect):
    journal = await connect(cluster.url)
    keys = [KEY, *(SessionKey("ann", f"s{number}") for number in range(20))]
    for key in keys:
        await start(journal, 1, key)
    node = cluster.node_of(SLOT)
    node.kill()
    with pytest.raises(Unavailable):
        await journal.append(KEY, event(2), LISTING, wake=False)
    node.start()
    assert await until_available(partial(journal.append, KEY, event(2), LISTING, False))
    assert len(await journal.summaries("ann", "", 100)) == len(keys)


async def test_journals_follow_a_cluster_failover(connect):
    with Cluster() as cluster:
        primary = cluster.node_of(SLOT)
        journal = await connect(primary.url.replace("redis", "redis+cluster"))
        await start(journal, 1)
        replica = cluster.add_replica(primary).client()
        wait_until(lambda: replica.keys("gradwire:{ann:demo}"), "the replica has the session")
        primary.kill()
        replica.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        assert await until_available(partial(journal.append, KEY, event(2), LISTING, False))
