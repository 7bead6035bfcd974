"""The service is killed, or told to stop."""

import asyncio
import os
import random
import signal
import threading
from contextlib import closing

import pytest

from gradwire import Client, Unavailable
from gradwire_service.store import SessionKey, journal_at
from tests.faults.runs import Run, impatient
from tests.support.nginx import Nginx
from tests.support.redis_servers import wait_until
from tests.support.service import Service
from tests.workers.team import Team, gist, problem, together

pytestmark = pytest.mark.slow

LARGE = 1 << 19  # From 2 MiB up, the store's `models_per_snapshot` says when one is due.


def stored(id, redis=None, data=None):
    """The end of a session's journal."""

    async def read():
        journal = journal_at(redis, data)
        await journal.open(lambda _: None)
        try:
            return await journal.read(SessionKey("", id), None)
        finally:
            await journal.close()

    return asyncio.run(read())


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["redis", "sqlite"])
def test_twenty_kills_at_random_moments_end_on_a_calm_runs_bits(client, redis, tmp_path, kind):
    store = {"redis": redis.url} if kind == "redis" else {"data": tmp_path}
    rng, snapshot, snapshots_cut_short = random.Random(0), 0, set()
    every = journal_at(store.get("redis"), tmp_path).models_per_snapshot
    with Service(**store) as service, impatient(service) as caller:
        run = Run(caller, LARGE)
        creation = stored(run.id, **store).head_number
        for _ in range(20):
            if rng.random() < 0.3:  # Aim at the next snapshot.
                steps, seconds = max(0, snapshot + every - creation - run.steps), 0.002
            else:  # After no steps, the kill may fall in the recovery.
                steps, seconds = rng.randrange(every), 0.05
            run.step(steps)
            kill = threading.Timer(rng.uniform(0, seconds), os.kill, (service.pid, signal.SIGKILL))
            kill.start()
            with pytest.raises(Unavailable):
                run.step(10**6)
            tail = stored(run.id, **store)
            assert tail.head_number - creation - run.steps in (0, 1)
            if tail.head_number >= (snapshot := tail.snapshot_number) + every:
                snapshots_cut_short.add(snapshot)
            service.restart()
        assert run.step().is_calm(client)
        assert run.session.info()["step"] == run.steps
        assert snapshot and snapshots_cut_short
        assert "Traceback" not in service.log
        run.session.delete()


def test_a_snapshot_keeps_an_open_round_and_what_answers_a_resend(http, store, replicas):
    first, second = replicas
    with closing(Team(http, first.url, "sync", count=2)) as team:
        answered, _ = team.round(0, a=2, b=4)
        team.enter("a", 1, 6)
        while not stored(team.id, store.url).snapshot_number:
            for _ in range(50):
                team.call("POST", "/metric", value=1)
        first.kill()
        assert team.send("b", 0, 4, url=second.url) == answered
        assert gist(team.send("b", 1, 8, url=second.url)) == (True, 2, "deltas", -7)
        assert gist(team.send("a", 1, 6, url=second.url)) == (True, 2, "deltas", -7)


def test_sigterm_sends_a_waiting_worker_away_and_keeps_its_gradient(http, replicas):
    first, second = replicas
    with closing(Team(http, second.url, "sync", count=2)) as team:
        waiting = team.enter("a", 0, 2, url=first.url)
        assert first.terminate() == 0
        assert problem(waiting.result()) == (503, "unavailable")
        assert gist(team.send("b", 0, 4)) == gist(team.send("a", 0, 2)) == (True, 1, "deltas", -3)


def test_workers_behind_nginx_ride_out_a_rolling_restart(client, replicas):
    def restart_each(run):
        for replica in replicas:
            run.step(2)
            wait_until(lambda: run.session.info()["roster"]["waiting_for"], "the other waits")
            assert replica.terminate() == 0
            replica.start()
        return run.step(2)

    def work(id, rank):
        run = Run(caller, id=id, worker=rank, workers={"mode": "sync", "count": 2})
        return restart_each(run) if rank else run.step(6)

    with Nginx(replica.port for replica in replicas) as nginx, Client(nginx.url) as caller:
        assert all(run.is_calm(client) for run in together(work, 2))
