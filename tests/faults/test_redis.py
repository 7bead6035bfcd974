"""Redis is down, full, or has lost something."""

import shutil
from contextlib import closing

import pytest

from gradwire import Client, LostData, NotFound, StoreFull, Unavailable
from tests.faults.runs import Run, impatient
from tests.workers.team import Team, gist, problem

pytestmark = pytest.mark.slow

# A gradient rides in its record, goes ahead as a chunk, or comes in parts.
WAYS = pytest.mark.parametrize(("size", "parts"), [(9, False), (20_000, False), (20_000, True)])


@WAYS
def test_a_step_fails_while_redis_is_down_and_its_resend_works(
    client, store, replicas, size, parts
):
    service = replicas[0]
    with impatient(service, parts=parts) as caller:
        run = Run(caller, size).step(3)
        store.kill()
        with pytest.raises(Unavailable) as failure:
            run.step()
        health = service.status_of("/healthz"), service.status_of("/readyz")
        store.start()
        assert (type(failure.value), failure.value.status, health) == (Unavailable, 503, (200, 503))
        service.wait_until_ready()
        assert run.step(3).is_calm(client)


@WAYS
def test_a_step_fails_while_redis_is_full_and_its_resend_works(
    client, store, replicas, size, parts
):
    with impatient(replicas[0], parts=parts) as caller, store.client() as redis:
        run, spare = Run(caller, size).step(3), Run(caller, size)
        redis.config_set("maxmemory", 1)
        try:
            with pytest.raises(StoreFull):
                run.step()
            assert run.session.info()["step"] == 3
            spare.session.delete()
        finally:
            redis.config_set("maxmemory", 0)
        assert run.step(3).is_calm(client)


def test_a_round_outlives_its_redis(http, store, replicas):
    first, second = replicas
    with closing(Team(http, first.url, "sync", count=2)) as team:
        waiting = team.enter("a", 0, 2)
        store.kill()
        reply = waiting.result()
        store.start()
        assert problem(reply) == (503, "unavailable")
        for replica in replicas:
            replica.wait_until_ready()
        assert gist(team.send("b", 0, 4, url=second.url)) == (True, 1, "deltas", -3)
        assert gist(team.send("a", 0, 2)) == (True, 1, "deltas", -3)


class Backup:
    def __init__(self, store, replicas, folder):
        self._store, self._replicas, self._folder = store, replicas, folder
        shutil.copytree(store.dir / "appendonlydir", folder)

    def restore(self):
        self._store.kill()
        shutil.rmtree(self._store.dir / "appendonlydir")
        shutil.copytree(self._folder, self._store.dir / "appendonlydir")
        self._store.start()
        for replica in self._replicas:
            replica.wait_until_ready()


@pytest.fixture
def back_up(store, replicas, tmp_path):
    return lambda: Backup(store, replicas, tmp_path / "backup")


def test_after_an_older_dump_a_caller_is_told_and_can_go_on_from_it(client, replicas, back_up):
    with Client(replicas[0].url) as caller:
        run = Run(caller).step(3)
        backup = back_up()
        run.step(2)
        backup.restore()
        for _ in range(2):
            with pytest.raises(LostData):
                run.step()
        run.session.load(run.params)
        run.steps = 3
        assert run.session.next_step > 5
        assert run.step(3).is_calm(client)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("witnessed", [True, False], ids=["by a replica", "by the stamp alone"])
def test_the_same_step_on_another_history_gives_no_delta(http, replicas, back_up, mode, witnessed):
    first, second = replicas
    with closing(Team(http, first.url, mode, count=1 if mode == "sync" else None)) as team:
        backup = back_up()
        stamp = team.send("a", 0, 1)["stamp"]
        backup.restore()
        assert team.send("b", 0, 50, url=second.url)["step"] == 1
        fields = {} if witnessed else {"stamp": stamp, "url": second.url}
        assert problem(team.send("a", 1, 1, **fields)) == (409, "lost-data")
        assert team.call("GET", "/params", second.url)["params"] == {"w": [-50]}


def test_a_worker_is_told_when_the_gradient_that_it_waits_on_is_lost(http, replicas, back_up):
    with closing(Team(http, replicas[0].url, "sync", count=2)) as team:
        backup = back_up()
        waiting = team.enter("a", 0, 2)
        backup.restore()
        if problem(reply := waiting.result()) == (503, "unavailable"):
            reply = team.send("a", 0, 2)
        assert problem(reply) == (409, "lost-data")
        assert gist(team.round(team.call("GET")["step"], a=2, b=4)[0])[::3] == (True, -3)


def test_a_session_that_redis_forgot_does_not_start_afresh(replicas, back_up):
    backup = back_up()
    with Client(replicas[0].url) as caller:
        run = Run(caller).step(3)
        backup.restore()
        with pytest.raises(NotFound, match="the store lost it"):
            run.step()
        Run(caller, id=run.id).step(3)
        with pytest.raises(LostData):
            run.step()


def flip_a_bit(redis, key):
    redis.setbit(key, 999, 1 - redis.getbit(key, 999))


HARMS = {
    "missing": lambda redis, key: redis.delete(key),
    "short": lambda redis, key: redis.set(key, redis.get(key)[:-4]),
    "flipped": flip_a_bit,
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_harmed_chunk_never_gives_a_wrong_delta(client, store, replicas, harm):
    """The replica that holds the session goes on rightly. One that must read it says so."""
    with impatient(replicas[0]) as hot, impatient(replicas[1]) as cold, store.client() as redis:
        run = Run(hot).step(2)
        chunks = redis.keys(f"{run.key}:chunk:*")
        assert len(chunks) >= 3
        for chunk in chunks:
            intact = redis.get(chunk)
            HARMS[harm](redis, chunk)
            with pytest.raises(LostData):
                cold.session(run.id).step(run.gradient())
            redis.set(chunk, intact)
        HARMS[harm](redis, chunks[0])
        assert run.step(2).is_calm(client)
        cold.session(run.id).delete()
        assert not redis.keys(f"{run.key}*")
