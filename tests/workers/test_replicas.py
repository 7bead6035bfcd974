"""The workers of one session, on different processes of the service."""

import sys
import time
from contextlib import closing

import httpx
import numpy as np
import psutil
import pytest

from gradwire import Client
from tests.client.models import bits, draw
from tests.support.nginx import Nginx
from tests.support.redis_servers import wait_until
from tests.support.service import Service
from tests.workers.team import DESCENT, Team, gist, problem, together

pytestmark = pytest.mark.slow

# A waiting step rereads the store now and then, in case news was lost. Here it never does, so only
# a wake-up can end a wait.
NEVER_POLLING = """
from gradwire_service.cli import main
from gradwire_service.sessions.replica import session
session._REREAD_SECONDS *= 1e6
main()
"""
LIMITS = ("--max-workers", "6", "--max-in-flight-bytes", "1000000")


@pytest.fixture(scope="module", params=["redis", "sqlite"])
def urls(request, redis, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    store = {"redis": redis.url} if request.param == "redis" else {"data": folder}
    options = {"launcher": (sys.executable, "-c", NEVER_POLLING), "preload": True, **store}
    with Service(*LIMITS, **options) as first, Service(*LIMITS, **options) as second:
        yield first.url, second.url


@pytest.fixture
def url(urls):
    return urls[0]


@pytest.fixture
def other(urls):
    return urls[1]


def test_a_round_that_closes_on_one_replica_wakes_the_other(form, other):
    team = form("sync", count=2)
    for step in range(3):
        waiting = team.enter("a", step, 2)
        assert team.send("b", step, 4, url=other) == waiting.result()
    assert team.params() == {"w": [-9]}


def test_leaving_changing_and_deleting_wake_the_other_replica(form, other):
    team = form("sync", count=3)
    waiting = team.enter("a", 0, 2)
    team.leave("b", url=other)
    team.patch(url=other, workers={"count": 2})
    assert gist(waiting.result()) == (True, 1, "deltas", -2)
    team.patch(workers={"count": 3})
    waiting = team.enter("a", 1, 2)
    team.leave("c", url=other)
    assert gist(waiting.result()) == (True, 2, "deltas", -2)
    team.patch(workers={"count": 4})
    waiting = team.enter("a", 2, 2)
    team.call("DELETE", url=other)
    assert problem(waiting.result()) == (404, "not-found")


def test_in_ssp_each_gradient_of_the_slowest_wakes_the_other_replica(form, other):
    team = form("ssp", count=2, max_lead=1)
    ahead, behind = team.send("a", 0, 1), {"step": 0}
    for _ in range(3):
        waiting = team.send_later("a", ahead["step"], 1)
        time.sleep(0.1)
        assert not waiting.done()
        behind = team.send("b", behind["step"], 1, url=other)
        ahead = waiting.result()
    assert gist(ahead) == (True, 7, "params", -7)


@pytest.mark.parametrize(
    ("workers", "size", "steps"),
    [
        # These pass a snapshot.
        pytest.param({"mode": "sync", "count": 6}, 8000, 90, id="sync"),
        pytest.param({"mode": "async"}, 8000, 90, id="async"),
        pytest.param({"mode": "ssp", "count": 6, "max_lead": 2}, 8000, 90, id="ssp"),
        # Two such requests fill max_in_flight_bytes, and each replica must take three.
        pytest.param({"mode": "sync", "count": 6}, 50_000, 2, id="crowded"),
    ],
)
def test_workers_that_race_on_two_replicas_count_each_gradient_once(urls, workers, size, steps):
    def work(id, rank):
        params = np.full(size, rank, np.float32)
        with Client(urls[rank % 2], parts=rank < 2) as client:
            settings = {"optimizer": DESCENT, "reduce": "sum", "workers": workers}
            session = client.create(params, id=id, worker=rank, **settings)
            for _ in range(steps):
                assert session.update(params, np.full(size, 10 * 2**rank)).applied
        return session.next_step, params

    _, last = max(together(work, 6), key=lambda result: result[0])
    (start,) = np.unique(last + steps * 10 * (2**6 - 1))
    assert start in range(6)


def test_a_failed_commit_of_parts_keeps_no_room_from_other_workers(http, url):
    params, workers = np.zeros(100_000, np.float32), {"mode": "async"}
    idle = "gradwire_in_flight_bytes 0.0"
    wait_until(lambda: idle in http.get(f"{url}/metrics").text, "earlier requests have ended")
    with Client(url, patience=0) as client:
        session = client.create(params, optimizer=DESCENT, workers=workers, worker="a")
        query = {"worker": "b", "step": 0, "part_size": 1024, "upload": "unsent"}
        reply = http.post(f"{url}/v1/sessions/{session.id}/step", params=query)
        assert problem(reply.json()) == (409, "parts-missing")
        assert session.update(params, params).applied


def test_a_full_roster_forgets_a_worker_that_is_gone_before_a_live_one(form, other):
    team = form("async")
    for worker in "abcdef":
        team.send(worker, 0, 1)
    team.leave("c")
    assert gist(team.send("g", 6, 1, url=other)) == (True, 7, "params", -7)
    assert gist(team.send("h", 7, 1)) == (True, 8, "params", -8)
    assert list(team.states()) == list("bdefgh")
    assert gist(team.send("a", 0, 1)) == (False, 8, "params", -8)  # Its resend is not new.


def test_a_full_ssp_roster_forgets_only_a_worker_that_is_gone(form, other):
    team = form("ssp", count=6, max_lead=9)
    for worker in "abcdef":
        team.send(worker, 0, 1)
    assert team.send("g", 6, 1)["limit"] == "max_workers"
    team.leave("a")
    assert gist(team.send("g", 6, 1, url=other)) == (True, 7, "params", -7)
    assert list(team.states()) == list("bcdefg")
    team.leave("b")
    assert gist(team.send("a", 0, 1)) == (False, 7, "params", -7)  # Its resend is not new.


@pytest.mark.parametrize("urls", ["redis"], indirect=True)
def test_workers_behind_nginx_and_beside_it_share_rounds(urls):
    shapes = {"w": (30_000,)}

    def train(doors):
        def work(id, rank):
            params = draw(shapes, 0)
            with Client(doors[rank]) as client:
                workers = {"mode": "sync", "count": 4}
                session = client.create(params, id=id, worker=rank, workers=workers)
                for step in range(5):
                    session.update(params, draw(shapes, [rank, step]), weight=rank + 1)
            return bits(params)

        return together(work, 4)

    with Nginx(httpx.URL(url).port for url in urls) as nginx:
        assert train([nginx.url, nginx.url, *urls]) == [train([urls[0]] * 4)[0]] * 4


def test_the_processes_of_one_serve_share_a_round_and_drain_together():
    unpooled = httpx.Limits(max_keepalive_connections=0)
    with (
        Service("--workers", "2") as service,
        httpx.Client(trust_env=False, timeout=120, limits=unpooled) as http,
        closing(Team(http, service.url, "sync", count=2)) as team,
    ):

        def servers():
            children = psutil.Process(service.pid).children()
            return [child for child in children if "spawn_main" in " ".join(child.cmdline())]

        wait_until(lambda: len(servers()) == 2, "both processes run")
        first, second = servers()
        first.suspend()  # So that the other takes the connection.
        waiting = team.enter("a", 0, 2)
        first.resume()
        second.suspend()
        reply = team.send("b", 0, 4)
        second.resume()
        assert gist(waiting.result()) == gist(reply) == (True, 1, "deltas", -3)

        waiting = team.enter("a", 1, 2)
        assert service.terminate() == 0
        assert problem(waiting.result()) == (503, "unavailable")
