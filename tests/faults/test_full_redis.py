"""A Redis with a cap stays under it, and the sessions that it has let in go on training."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from gradwire import Client, StoreFull
from tests.faults.runs import Run, impatient
from tests.faults.test_parts import PARTS, Upload
from tests.support.redis_servers import Cluster, RedisServer, wait_until
from tests.support.service import Service
from tests.workers.team import together

pytestmark = pytest.mark.slow

CAP, SIZE = 48 << 20, 250_000  # Under AdamW, a snapshot of this size takes 4 MB.
SGD = {"name": "sgd", "lr": 0.01}


@pytest.fixture(scope="module")
def _deployment():
    with (
        RedisServer() as store,
        Service(redis=store.url) as first,
        Service(redis=store.url) as second,
    ):
        yield store, [first, second]


@pytest.fixture
def admin(store, replicas):
    """An empty Redis with a cap."""
    with store.client() as admin:
        admin.flushall()
        admin.config_set("maxmemory", CAP)
        yield admin


@pytest.fixture
def callers(admin, replicas):
    """One for each replica. They resend nothing, so each 507 is seen."""
    with impatient(replicas[0]) as first, impatient(replicas[1]) as second:
        yield first, second


@contextmanager
def staying_under(cap, *servers):
    peaks, done = [0], threading.Event()

    def watch(server):
        with server.client() as admin:
            while not done.wait(0.01):
                peaks.append(admin.info("memory")["used_memory"])

    with ThreadPoolExecutor() as pool:
        watching = pool.map(watch, servers)
        try:
            yield
        finally:
            done.set()
        list(watching)
    assert cap / 3 < max(peaks) <= cap


def fill(callers, size=SIZE, **settings):
    """As many sessions as are let in."""
    runs = []
    with pytest.raises(StoreFull):
        for number in range(300):
            runs.append(Run(callers[number % len(callers)], size, **settings))
    return runs


def train_at_once(runs, steps):
    with ThreadPoolExecutor(len(runs)) as pool:
        return list(pool.map(lambda run: run.step(steps), runs))


def test_sessions_are_refused_at_creation_and_those_let_in_train_on(client, store, admin, callers):
    with staying_under(CAP, store):
        runs = fill(callers)
        assert len(runs) >= 5
        train_at_once(runs, 40)
    assert runs[0].is_calm(client) and runs[-1].is_calm(client)
    for run in runs:
        run.session.delete()
    wait_until(lambda: admin.keys() == [], "no key is left", 5)


def test_a_refusal_gives_the_figures_and_a_deletion_makes_room(callers):
    first, *runs = train_at_once(fill(callers), 3)
    checkpoint = first.session.checkpoint()
    for grow in (
        lambda: Run(callers[0], SIZE),
        lambda: callers[0].restore(checkpoint),
        first.session.fork,
    ):
        with pytest.raises(StoreFull) as refusal:
            grow()
        needed, left = (
            int(n.replace(",", "")) for n in re.findall(r"[\d,]{5,}|\b0\b", str(refusal.value))
        )
        assert left < needed and 5e6 < needed < 7e6
    first.session.delete()
    runs.pop().session.delete()
    train_at_once([*runs, Run(callers[1], SIZE)], 10)


def test_a_burst_of_creations_on_two_replicas_takes_no_more_than_there_is(store, callers):
    def create(number):
        with suppress(StoreFull):
            return Run(callers[number % 2], SIZE)

    with staying_under(CAP, store), ThreadPoolExecutor(20) as pool:
        runs = [run for run in pool.map(create, range(20)) if run]
        assert 3 <= len(runs) < 10
        train_at_once(runs, 20)


def test_a_new_session_gets_the_room_of_an_idle_ones_journal(client, store, replicas, callers):
    idle = [Run(callers[1], SIZE, optimizer=SGD) for _ in range(2)]
    train_at_once(idle, 15)  # One more, and they would take snapshots of their own.
    replicas[1].restart()  # So no process has them in memory.
    with staying_under(CAP, store):
        runs = fill(callers[:1])
        assert len(runs) >= 4
        train_at_once(runs, 20)
    with Client(replicas[1].url) as caller:
        idle[0].move_to(caller)
        assert idle[0].step(2).is_calm(client, optimizer=SGD)


def test_a_patch_that_grows_the_state_needs_the_room_for_it(client, store, callers):
    runs, grown = fill(callers, optimizer=SGD), 0
    for _ in range(2):
        runs.pop().session.delete()
    with staying_under(CAP, store):
        train_at_once(runs, 2)
        with pytest.raises(StoreFull, match="more bytes"):
            for run in runs:
                run.session.patch(optimizer={"name": "adam"})
                grown += 1
        assert 1 <= grown < len(runs)
        runs[-1].session.patch(optimizer={"name": "sgd", "lr": 0.01})
        train_at_once(runs, 20)
    assert runs[-1].is_calm(client, optimizer=SGD)


def test_small_sessions_train_on_in_a_full_store(store, admin, callers):
    admin.config_set("maxmemory", cap := 12 << 20)
    runs = fill(callers, 8000)
    with staying_under(cap, store), ThreadPoolExecutor(4) as pool:
        assert {run.steps for run in pool.map(lambda run: run.step(30), runs)} == {30}


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_workers_on_two_replicas_train_on_in_a_full_store(store, replicas, callers, mode):
    workers = {"mode": mode, "count": 4 if mode == "sync" else None}

    def work(id, rank):
        with Client(replicas[rank % 2].url, parts=rank > 1, patience=20) as caller:
            run = Run(caller, SIZE, id="team", worker=rank, workers=workers)
            return run.step(10).session.info()["updates"]

    Run(callers[0], SIZE, id="team", worker=0, workers=workers)
    with staying_under(CAP, store):
        train_at_once(fill(callers) + fill(callers, SIZE // 10), 2)
        assert max(together(work, 4)) == (10 if mode == "sync" else 40)


def test_parts_sent_to_two_replicas_commit_in_a_full_store(http, client, replicas, callers):
    run = Run(callers[0])
    train_at_once(fill(callers) + fill(callers, 20_000), 3)
    for step in range(8):
        upload = Upload(http, run)
        for index in range(PARTS):
            upload.put(replicas[index % 2], index)
        upload.take(upload.commit(replicas[step % 2]).raise_for_status().content)
    assert run.is_calm(client)


def test_a_store_that_is_over_its_cap_can_be_read_and_emptied(client, admin, callers):
    admin.config_set("maxmemory", 0)
    runs = train_at_once([Run(callers[0], SIZE) for _ in range(14)], 6)
    admin.config_set("maxmemory", CAP)
    assert (used := admin.info()["used_memory"]) > 2 * CAP
    with pytest.raises(StoreFull):
        runs[0].step()
    assert callers[1].session(runs[1].id).checkpoint() == runs[1].session.checkpoint()
    assert admin.info()["used_memory"] < used + (8 << 20)
    while len(runs) > 4:
        runs.pop().session.delete()
    assert all(run.is_calm(client) for run in train_at_once(runs, 20))


def test_sessions_from_before_the_cap_count_before_a_new_one(store, admin, callers):
    admin.config_set("maxmemory", 0)
    earlier = [Run(callers[0], SIZE) for _ in range(4)]
    admin.config_set("maxmemory", CAP)
    later = fill(callers[:1])
    assert 1 <= len(later) <= 3
    with staying_under(CAP, store):
        train_at_once(earlier + later, 20)


def test_the_promise_of_a_session_that_an_older_release_deleted_is_removed(admin, callers):
    Run(callers[0], SIZE).step()
    assert admin.exists("gradwire:{index}:promises")
    admin.delete(
        *admin.keys("gradwire:{:*"), "gradwire:{index}:sessions", "gradwire:{index}:format"
    )
    wait_until(lambda: admin.keys() == [], "no key is left", 5)


def test_each_node_of_a_cluster_keeps_to_its_own_cap(client):
    cap = CAP * 2 // 3
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster("--maxmemory", cap))
        service = stack.enter_context(Service(redis=cluster.url))
        caller, runs = stack.enter_context(impatient(service)), []
        with staying_under(cap, *cluster.nodes):
            for number in range(30):
                with suppress(StoreFull):
                    runs.append(Run(caller, SIZE, id=f"s{number}"))
            assert 9 <= len(runs) <= 12
            train_at_once(runs, 20)
        assert runs[-1].is_calm(client)
        for run in runs:
            run.session.delete()
        wait_until(
            lambda: not any(node.client().keys() for node in cluster.nodes), "no key is left"
        )
