"""What a session costs a process: in memory while it is there, and in replay when it comes back."""

import asyncio
import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

from gradwire import Client
from gradwire_service.optim import RULES
from gradwire_service.sessions import (
    Limits,
    RawFields,
    Replica,
    RoundPartFields,
    current,
    read_round_part,
    upload,
)
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.replica.transaction import Transaction, read_once
from gradwire_service.store import SessionKey, journal_at
from tests.faults.runs import Run
from tests.faults.test_kills import stored
from tests.support.redis_relay import Relay
from tests.support.redis_servers import RedisServer, wait_until
from tests.support.service import Service

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def replica_on():
    """Makes the sessions' half of another replica, in this process."""
    journals = []

    async def replica_on(url, max_cache_bytes=1 << 30):
        journals.append(journal := journal_at(url, None))
        replica = Replica(journal, Limits(1 << 30, max_cache_bytes))
        await journal.open(replica.hear)
        return replica

    yield replica_on
    for journal in journals:
        await journal.close()


def calls(admin, command):
    return admin.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


async def nothing(state):
    pass


def test_eleven_hundred_small_sessions_stay_in_memory():
    with RedisServer() as server, Service(redis=server.url) as service, Client(service.url) as own:
        runs = [Run(own, 10).step() for _ in range(1100)]
        (admin := server.client()).config_resetstat()
        for run in runs:
            run.step()
        assert calls(admin, "zscore") == 0  # Loading a session checks that it is listed.
        service.restart()
        runs[0].step()
        assert calls(admin, "zscore") > 0


def test_a_session_that_is_evicted_at_every_step_replays_little(client):
    with (
        RedisServer() as server,
        Service("--max-cache-bytes", "40000", redis=server.url) as service,
        Client(service.url) as caller,
    ):
        runs = [Run(caller, 1000).step(200) for _ in range(2)]
        (admin := server.client()).config_resetstat()
        for run in runs * 40:
            run.step()
        assert 80 < calls(admin, "hget") < 80 * 40  # Reading a record takes one.
        assert runs[0].is_calm(client)


@pytest.mark.parametrize("kind", ["metric", "patch"])
@pytest.mark.parametrize("tensors", [False, True], ids=["watched", "loaded"])
async def test_a_replay_lets_others_in_after_each_event(client, redis, replica_on, kind, tensors):
    run = Run(client, 10)
    session = (await replica_on(redis.url)).session(SessionKey("", run.id))
    await Transaction(session).run_at_head(nothing, tensors=tensors)
    seen = {first := session.copy.number}
    for number in range(1, 21):
        run.session.metric(number) if kind == "metric" else run.session.patch(
            ttl_seconds=9 * number
        )
    replaying = asyncio.create_task(Transaction(session).run_at_head(nothing, tensors=tensors))
    while not replaying.done():
        seen.add(session.copy.number)
        await asyncio.sleep(0)
    assert seen == set(range(first, first + 21))


def test_costly_changes_bring_the_next_snapshot_forward(client, redis):
    shapes = {f"layer{number}.w": [1] for number in range(2000)}
    groups = [{"match": [f"layer{number}.*"], "lr": 0.1} for number in range(200)]
    session = client.create(shapes=shapes, groups=groups)
    for number in range(1, 11):
        session.patch(optimizer={"lr": number})
    assert len(stored(session.id, redis.url).records) < 4
    session.delete()


WATCHED = {
    "many tensors": lambda client: client.create(shapes={f"w{n}": [2, 3] for n in range(20_000)}),
    "long names": lambda client: client.create(shapes={f"{n:0500}": [2] for n in range(2000)}),
    "many groups": lambda client: client.create(
        shapes={f"w{n}": [2] for n in range(500)},
        groups=[{"match": [f"w{n}"], "lr": 0.1} for n in range(500)],
    ),
    "a long journal": lambda client: Run(client, 10).step(500).session,
    "a long history": lambda client: Run(client, 10).step(1010).session,
}


async def held_and_counted(replica, key):
    """What watching a session allocates, and what the cache counts for it."""
    gc.collect()
    tracemalloc.start(16)
    await current(replica.session(key))
    gc.collect()
    snapshot = tracemalloc.take_snapshot()
    tracemalloc.stop()
    # Threads that earlier tests left in this process allocate too.
    own = snapshot.filter_traces(
        [tracemalloc.Filter(True, "*/gradwire_service/*", all_frames=True)]
    )
    return sum(trace.size for trace in own.traces), sum(replica.cache.hot.values())


@pytest.mark.parametrize("kind", WATCHED)
async def test_a_watched_session_counts_what_it_holds(client, redis, replica_on, kind):
    made = WATCHED[kind](client)
    key = SessionKey("", made.id)
    await current((await replica_on(redis.url)).session(key))  # For what is built only once.
    held, counted = await held_and_counted(await replica_on(redis.url), key)
    if held > counted:  # Work in the background passes, and a count that is too low does not.
        held, counted = await held_and_counted(await replica_on(redis.url), key)
    made.delete()
    assert held <= counted < 5 * held


async def test_watched_sessions_make_way_for_each_other(client, redis, replica_on):
    replica = await replica_on(redis.url, 8 << 20)
    for made in [WATCHED["many tensors"](client) for _ in range(3)]:
        await current(replica.session(SessionKey("", made.id)))
        made.delete()
    assert len(replica.cache.hot) == 1


async def test_a_change_by_another_replica_counts_here_too(client, redis, replica_on):
    run, replica = Run(client, 250_000, optimizer="sgd"), await replica_on(redis.url)
    session = replica.session(SessionKey("", run.id))
    await read_once(session, nothing)
    before = replica.cache.hot[session]
    run.session.patch(optimizer="adam")
    await read_once(session, nothing)
    assert replica.cache.hot[session] >= before + 2 * run.params.nbytes


async def test_an_idle_session_counts_until_its_last_snapshot_is_written(client, redis, replica_on):
    run = Run(client, 250_000).step()
    with Relay(redis) as relay:
        replica = await replica_on(relay.url)
        session = replica.session(key := SessionKey("", run.id))
        await read_once(session, nothing)
        relay.rate, session.used_at = 10e6, session.used_at - 601
        await replica.tidy()
        assert replica.cache.hot[session] > 4 * run.params.nbytes
        while replica.cache.hot:
            await asyncio.sleep(0.02)
            await replica.tidy()
        assert (await replica.journal.read(key, None)).records == []


FEATURES = {
    **{rule: {"optimizer": rule} for rule in RULES if rule != "newton"},
    "extras": {"optimizer": "adam", "ema": 0.9, "accumulate": 2, "wire": "int8"},
    "hunt": {"optimizer": "adam", "schedule": "hunt"},
    "median": {"reduce": "median", "accumulate": 2},
    "privacy": {"clip": {"each": 1}, "privacy": {"noise_multiplier": 1, "delta": 0.1}},
}


@pytest.mark.parametrize("feature", FEATURES)
async def test_a_session_keeps_within_what_it_was_promised(client, redis, replica_on, feature):
    params = {"matrix": np.ones((400, 400)), "vector": np.ones(160_000)}
    made, replica = client.create(params, **FEATURES[feature]), await replica_on(redis.url)
    session = replica.session(key := SessionKey("", made.id))
    await current(session)
    need, before = session.copy.need, session.copy.backlog_bytes
    for _ in range(3):
        made.update(params, {name: 0.01 * array for name, array in params.items()}, loss=1.0)
    await current(session)
    assert session.copy.backlog_bytes - before <= 3 * need.journal
    await replica.shorten_journal(key)
    assert (await replica.journal.read(key, None)).records == []
    assert await replica.journal.accounts.size(key) <= need.snapshot
    made.delete()


@pytest.mark.parametrize("then", ["eviction", "patch", "stall"])
@pytest.mark.parametrize("names", [[None], ["a", "b"]], ids=["one caller", "round"])
async def test_an_abandoned_upload_holds_only_its_own_gradient(
    redis, client, replica_on, names, then
):
    async def read_zeros(into):
        into[:] = bytes(len(into))

    async def preview_of_first_part():
        state = await current(session)
        form = state.setup.wiring.raw_form("", "")
        for name in names:
            fields = RawFields(step=0, worker=name, part_size=256, upload="gone")
            async with upload.open_upload(session, state, fields, form) as parts:
                await parts.receive(0, read_zeros)
                if own := await parts.preview(0, fields):
                    return own
        fields = RoundPartFields(step=0, part_size=256)
        return await read_round_part(session, fields, form.selection, 0, None)

    team = {"worker": "a", "workers": {"mode": "sync", "count": 2}} if names[0] else {}
    run, replica = Run(client, **team), await replica_on(redis.url)
    session = replica.session(SessionKey("", run.id))
    deltas = weakref.ref((await preview_of_first_part()).vector.packed.values)
    optimizer = weakref.ref(session.state.tensors.optimizer)
    assert deltas() is not None
    if then == "eviction":
        replica.cache.evict(session)
        assert optimizer() is None
    elif then == "patch":
        run.session.patch(optimizer={"lr": 0.5})
        await read_once(session, nothing)
    else:
        await replica.uploads.drop_stalled(float("inf"))
    assert deltas() is None
    await replica.delete(session.key)


async def test_a_large_gradient_of_few_bytes_is_replayed_off_the_event_loop(
    redis, client, replica_on, monkeypatch
):
    def noting_decode(*arguments):
        threads.append(threading.current_thread())
        decode(*arguments)

    threads, decode = [], Vector.decode
    monkeypatch.setattr(Vector, "decode", noting_decode)
    run, replica = Run(client, 1 << 20, wire={"up": "top_k"}).step(), await replica_on(redis.url)
    await read_once(replica.session(SessionKey("", run.id)), nothing)
    assert threads and threading.current_thread() not in threads
    run.session.delete()


def test_gradients_of_few_bytes_do_not_make_a_long_replay(redis, http, client):
    session = client.create(shapes={"w": [2048, 2048]}, optimizer="sgd", wire={"up": "low_rank"})
    zeros, headers = bytes(4096 * 18), {"Content-Type": "application/octet-stream"}
    for _ in range(64):
        url = f"/v1/sessions/{session.id}/step"
        http.post(url, content=zeros, headers=headers).raise_for_status()
    wait_until(lambda: stored(session.id, redis=redis.url).snapshot_number, "there is a snapshot")
    session.delete()
