"""Sentinel, Cluster and Valkey under the service, with a password and TLS."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gradwire import Client, LostData
from tests.faults.runs import Run
from tests.support.redis_servers import (
    Cluster,
    RedisServer,
    SentinelGroup,
    make_certificate,
    wait_until,
)
from tests.support.service import Service
from tests.workers.team import together

pytestmark = pytest.mark.slow

PASSWORD = "p@ss/w:rd"
PAIR = {"mode": "sync", "count": 2}


@pytest.fixture
def locked(tmp_path):
    return {"password": PASSWORD, "tls": make_certificate(tmp_path)}


@pytest.mark.parametrize("program", ["redis-server", "valkey-server"])
def test_a_run_is_stored_behind_a_password_and_tls(client, locked, program):
    with (
        RedisServer(program=program, **locked) as store,
        Service(redis=store.url) as service,
        Client(service.url) as caller,
    ):
        run = Run(caller, 1 << 19).step(10)
        with store.client() as redis:
            wait_until(lambda: int(redis.hget(run.key, "base")), "there is a snapshot")
        service.restart()
        assert run.step(2).is_calm(client)
        assert "p@ss" not in service.log and "p%40ss" not in service.log


def test_a_failover_goes_unnoticed_or_ends_in_the_error_that_says_so(client, locked):
    """Of two sessions, only one steps after the Redis replica has been cut off."""
    with (
        SentinelGroup(**locked) as group,
        Service(redis=group.url) as service,
        Client(service.url) as caller,
        ThreadPoolExecutor(1) as pool,
    ):
        kept, lost = Run(caller).step(3), Run(caller).step(3)
        group.catch_up()
        with group.replica.client() as replica, group.primary.client() as primary:
            replica.config_set("masterauth", "wrong")
            primary.client_kill_filter(_type="replica")
        lost.step(2)
        group.primary.kill()
        going_on = pool.submit(kept.step, 3)
        group.fail_over()
        assert going_on.result().is_calm(client)
        with pytest.raises(LostData):
            lost.step()
        lost.session.load(lost.params)
        lost.steps = 3
        assert lost.step(2).is_calm(client)


def test_a_slot_migrates_unnoticed_under_workers_on_two_replicas(client):
    def work(id, rank):
        with Client(replicas[rank].url, parts=bool(rank)) as caller:
            run = Run(caller, id=id, worker=rank, workers=PAIR).step()
            if rank:
                return run.step(3 * len(cluster.nodes)).is_calm(client)
            for _ in cluster.nodes:
                migration = cluster.migration_of(run.key)
                next(migration)
                next(migration)  # One key has moved, and the session is on two nodes.
                stepping = pool.submit(run.step, 3)
                for _ in migration:
                    pass
                stepping.result()
            return run.is_calm(client)

    with (
        Cluster(password=PASSWORD) as cluster,
        Service(redis=cluster.url) as first,
        Service(redis=cluster.url) as second,
        ThreadPoolExecutor(1) as pool,
    ):
        replicas = first, second
        assert together(work, 2) == [True, True]
