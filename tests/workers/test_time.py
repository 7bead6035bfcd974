"""Workers that are away for long, and clocks that step back."""

import sys
from contextlib import closing

import httpx
import pytest

from tests.support.redis_servers import RedisServer
from tests.support.service import Service
from tests.workers.team import FOREVER, Team, gist, problem

pytestmark = pytest.mark.slow

# Runs the service on a wall clock that is off by the seconds in the file `offset`.
ON_A_SETTABLE_CLOCK = """
import pathlib, runpy, time
real, offset = time.time, pathlib.Path("offset")
time.time = lambda: real() + (float(offset.read_text()) if offset.exists() else 0)
runpy.run_module("gradwire_service", run_name="__main__")
"""


@pytest.fixture(scope="module")
def on_a_settable_clock():
    with Service(launcher=[sys.executable, "-c", ON_A_SETTABLE_CLOCK], preload=True) as service:
        yield service


class TestAClockThatStepsBack:
    @pytest.fixture
    def service(self, on_a_settable_clock):
        return on_a_settable_clock

    @pytest.fixture
    def http(self):
        with httpx.Client(trust_env=False, timeout=30) as http:
            yield http

    @pytest.fixture
    def step_back(self, service):
        def step_back():
            (service.folder / "next").write_text(str(-FOREVER))
            (service.folder / "next").replace(service.folder / "offset")

        yield step_back
        (service.folder / "offset").unlink()

    def test_the_grace_still_ends(self, form, step_back):
        team = form("sync", count=2, quorum=1, grace_seconds=1)
        waiting = team.enter("a", 0, 2)
        step_back()
        assert gist(waiting.result()) == (True, 1, "deltas", -2)

    def test_so_it_does_if_another_worker_comes_in_between(self, form, step_back):
        team = form("sync", count=3, quorum=1, grace_seconds=1.5)
        team.enter("a", 0, 2)
        step_back()
        assert gist(team.send("b", 0, 4)) == (True, 1, "deltas", -3)

    def test_the_timeout_still_comes(self, form, step_back):
        waiting = form("sync", count=2, timeout_seconds=1).enter("a", 0, 2)
        step_back()
        assert problem(waiting.result()) == (503, "workers-missing")

    def test_a_dead_worker_is_still_given_up_on(self, form, step_back):
        team = form("ssp", count=2, max_lead=1, timeout_seconds=0.5)
        team.round(0, a=0, dead=0)
        step_back()
        team.send("a", 2, 0)
        replies = [team.send("a", 3, 1) for _ in range(2)]
        assert gist(replies[-1]) == (True, 4, "params", -1)


def go_on(team, worker, steps):
    step = team.call("GET")["step"]
    for _ in range(steps):
        step = (reply := team.send(worker, step, 1))["step"]
    return {"step": step, "stamp": reply["stamp"]}


def test_a_worker_that_was_away_for_long_hears_of_a_loss(http):
    with (
        RedisServer() as redis,
        Service(redis=redis.url) as service,
        closing(Team(http, service.url, "async")) as team,
    ):
        kept = go_on(team, "kept", 5)
        redis.client().save()
        lost = go_on(team, "lost", 5)
        service.kill()  # So that no replica remembers those steps.
        redis.kill()
        redis.start()
        service.start()
        for steps in (300, 1000):  # The second time, a new process reads a snapshot.
            go_on(team, "busy", steps)
            service.restart()
            assert problem(team.send("lost", grads=1, **lost)) == (409, "lost-data")
        reply = team.send("kept", grads=1, **kept)
        assert (reply["applied"], reply["staleness"]) == (True, 1300)


def test_so_does_one_from_a_deleted_session(form, http, url):
    team = form("async")
    before = go_on(team, "a", 2)
    team.call("DELETE")
    body = {"id": team.id, "params": {"w": [0]}, "workers": {"mode": "async"}}
    http.post(f"{url}/v1/sessions", json=body).raise_for_status()
    go_on(team, "b", 300)
    assert problem(team.send("a", grads=1, **before)) == (409, "lost-data")
