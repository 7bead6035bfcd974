"""Sharded sessions on a store that fails, fills up or goes back, and on keepers that stop."""

import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest

from gradwire import Client, LostData, StoreFull, Unavailable
from tests.faults.phase_worker import connect
from tests.faults.phases import phase_of
from tests.faults.runs import SIZE, Run, impatient
from tests.faults.sharded import chunk_bytes, journals, listeners, records, saved
from tests.faults.test_full_redis import staying_under
from tests.support.forks import ForkedService
from tests.support.redis_servers import Cluster, RedisServer, wait_until
from tests.workers.team import together

pytestmark = pytest.mark.slow

CLIP = {"clip": {"norm": 1.0}}
PAIR = {"mode": "sync", "count": 2}


@pytest.fixture
def admin(rig):
    with rig.redis.client() as admin:
        yield admin


@pytest.fixture
def caller(rig):
    with connect(rig.urls) as caller:
        yield caller


@contextmanager
def tapping(rig, before):
    """Call `before` with the phase of each command of the first two replicas."""

    @contextmanager
    def around(command):
        before(phase_of(command))
        yield

    usual = [tap.around for tap in rig.taps]
    for tap in rig.taps:
        tap.around = around
    try:
        yield
    finally:
        for tap, own in zip(rig.taps, usual, strict=True):
            tap.around = own


def cutting(rig, phase):
    def cut(own):
        if own == phase:
            raise ConnectionError

    return tapping(rig, cut)


@contextmanager
def replicas_on(rig, store, *flags):
    replicas = [ForkedService(rig.forker, store.url, *flags) for _ in range(2)]
    with ExitStack() as stack:
        for replica in replicas:
            stack.callback(replica.kill)
            replica.start()
        yield replicas
    assert not any("Traceback" in replica.log for replica in replicas)


def test_steps_go_on_while_no_mail_can_be_sent(rig, caller):
    run = Run(caller, id=rig.new_id(), shards=2, **CLIP).step()
    with Client(rig.urls, parts=True, patience=0) as strict, cutting(rig, "mail"):
        run.move_to(strict)
        assert run.step(2).is_calm(rig.reader, **CLIP)


def test_resends_during_an_outage_do_not_pile_up_in_the_slices(rig, admin):
    with impatient(rig.replicas[0], parts=False) as caller:
        run = Run(caller, id=rig.new_id(), shards=2)
        _, first, _ = journals(admin, run.id)
        params_bytes = chunk_bytes(admin, first)
        with cutting(rig, "commit"):
            for _ in range(10):
                with pytest.raises(Unavailable):
                    run.step()
        assert chunk_bytes(admin, first) == 2 * params_bytes
        assert run.step(3).is_calm(rig.reader)
        assert run.session.info()["step"] == 3


def test_metrics_in_an_open_round_do_not_pile_up_in_the_slices(rig, admin, caller):
    run = Run(caller, id=rig.new_id(), shards=2, worker=0, workers=PAIR)
    other = Run(caller, id=run.id, shards=2, worker=1, workers=PAIR)
    before = admin.hget(run.key, "number")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(run.step)
        wait_until(lambda: admin.hget(run.key, "number") != before, "one is in")
        for _ in range(40):
            other.session.metric(1.0)
        longest = max(records(admin, each) for each in journals(admin, run.id))
        other.step()
    assert longest < 10
    assert waiting.result().is_calm(rig.reader)


def test_edits_do_not_pile_up_in_slices_that_no_replica_holds(rig, admin):
    with impatient(rig.replicas[0]) as caller:
        run = Run(caller, id=rig.new_id(), shards=2)
        for number in range(12):
            run.session.set_params(run.params + number)
            run.session.metric(1.0)
        run.session.set_params(run.params)
        assert max(records(admin, each) for each in journals(admin, run.id)) < 10
        assert run.step(2).is_calm(rig.reader)


@pytest.mark.parametrize("restarts", [False, True], ids=["remembered", "forgotten"])
@pytest.mark.parametrize("loss", ["session goes back", "slice goes back", "slice is gone"])
def test_older_data_ends_in_an_error_that_a_restore_mends(rig, admin, caller, loss, restarts):
    run = Run(caller, id=rig.new_id(), shards=2, **CLIP).step()
    own, _, second = journals(admin, run.id)
    go_back = saved(admin, own if loss == "session goes back" else second)
    checkpoint = run.step(5).session.checkpoint()
    wait_until(lambda: records(admin, second) < 4, "the slice has a later snapshot")
    admin.delete(second) if loss == "slice is gone" else go_back()
    if restarts:
        for replica in rig.replicas:
            replica.kill()
        rig.revive()
    with pytest.raises(LostData):
        run.step()
    with pytest.raises(LostData, match="Restore a checkpoint over"):
        rig.reader.session(run.id).params()
    run.session.restore(checkpoint)
    run.move_to(caller)
    assert run.step(3).is_calm(rig.reader, **CLIP)
    run.move_to(rig.reader)


def test_slices_go_back_with_their_session_if_their_snapshots_allow(rig, admin):
    run = Run(rig.reader, shards=2, **CLIP).step(2)
    go_back = saved(admin, journals(admin, run.id)[0])
    run.step(3)
    go_back()
    with pytest.raises(LostData):
        run.step()
    run.session.load(run.params)
    run.steps = 2
    assert run.step(2).is_calm(rig.reader, **CLIP)


def test_a_keeper_that_is_told_to_stop_costs_no_step(rig, caller):
    keeper, mail = rig.replicas[1], Counter()

    def stop_at_first_call(phase):
        mail[phase] += 1
        if (phase, mail[phase]) == ("mail", 1):
            keeper.signal(signal.SIGTERM)

    run = Run(caller, id=rig.new_id(), shards=2, **CLIP).step()
    with tapping(rig, stop_at_first_call):
        wait_until(lambda: run.step() and mail["mail"], "the keeper is called")
        keeper.wait()
    assert run.step(2).is_calm(rig.reader, **CLIP)
    assert run.session.info()["step"] == run.steps and "Traceback" not in keeper.log


def test_two_replicas_that_coordinate_at_once_count_each_gradient_once(rig):
    def work(id, rank):
        with connect(rig.urls[:: 1 - 2 * (rank % 2)]) as caller:
            params = np.zeros(SIZE, np.float32)
            session = caller.create(params, id=id, worker=rank, shards=2, **settings)
            mark = -(np.arange(SIZE) % 4 == rank).astype(np.float32)
            return id, sum(session.update(params, mark).applied for _ in range(12))

    settings = {"workers": {"mode": "async"}, "optimizer": {"name": "sgd", "lr": 1}}
    ids, counts = zip(*together(work, 4), strict=True)
    assert counts == (12,) * 4
    np.testing.assert_array_equal(rig.reader.session(ids[0]).params()["w"], np.full(SIZE, 12))


def test_a_keeper_whose_cache_holds_one_slice_serves_several_in_turn(rig):
    def work(id, rank):
        return Run(caller, 200_000, id=id, shards=4, worker=rank, workers=PAIR).step(3)

    with (
        replicas_on(rig, rig.redis, "--max-cache-bytes", "3000000") as replicas,
        Client([replica.url for replica in replicas], parts=True, patience=5) as caller,
    ):
        assert Run(caller, 400_000, shards=4, **CLIP).step(3).is_calm(rig.reader, **CLIP)
        assert all(run.is_calm(rig.reader) for run in together(work, 2))


@pytest.mark.parametrize("team", [1, 2])
def test_slices_train_on_through_snapshots_in_a_full_store(rig, team):
    size, cap = 250_000, 32 << 20

    def train(rank):
        workers = {"worker": rank, "workers": PAIR} if team > 1 else {}
        return Run(caller, size, id="sliced", shards=2, **workers)

    with (
        RedisServer("--maxmemory", cap) as store,
        replicas_on(rig, store) as replicas,
        Client([replica.url for replica in replicas], parts=True, patience=20) as caller,
        impatient(replicas[0]) as other,
        staying_under(cap, store),
        ThreadPoolExecutor() as pool,
    ):
        runs = [train(rank) for rank in range(team)]
        for filler in (size, size // 10):
            with suppress(StoreFull):
                while True:
                    Run(other, filler).step(2)
        runs = list(pool.map(lambda run: run.step(20), runs))
        for _ in range(10):
            runs[0].session.set_params(runs[0].params)
        assert runs[0].is_calm(rig.reader)


def test_slots_migrate_unnoticed_under_a_sharded_run(rig):
    with (
        Cluster() as cluster,
        replicas_on(rig, cluster) as replicas,
        connect([replica.url for replica in replicas]) as caller,
        ThreadPoolExecutor(1) as pool,
    ):
        run = Run(caller, id="moved", shards=2, **CLIP).step()
        own = {key for node in cluster.nodes for key in journals(node.client(), run.id)}
        assert len(own) == 3
        for key in [*own, "{index}"]:
            migration = cluster.migration_of(key)
            next(migration)
            stepping = pool.submit(run.step, 2)
            for _ in migration:
                pass
            stepping.result()
        assert run.is_calm(rig.reader, **CLIP)
        with cluster.node_of("{index}").client() as node:
            wait_until(lambda: listeners(node) == 2, "the replicas can call each other again")
