"""The roll call: what a new process learns of the others, and whose rate counts."""

import gc
import json
import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import numpy as np
import pytest

from gradwire import Client, NotFound
from gradwire.team import Team as Place
from tests.support.redis_servers import wait_until
from tests.support.service import Service
from tests.workers.team import DESCENT, FOREVER, problem

# It takes a step for each line that it reads, so it is idle in between.
WORKER = """
import sys, numpy, gradwire, gradwire.team
url, id, name = sys.argv[1:]
client, params = gradwire.Client(url), numpy.zeros(1)
session = client.create(params, id=id, worker=name, **{settings})
team = gradwire.team.Team(client, id, name)
for _ in sys.stdin:
    print(session.update(params, [1]).step, flush=True)
"""
SETTINGS = {"workers": {"mode": "sync", "count": 3}, "optimizer": DESCENT}


@pytest.fixture
def start(client, monkeypatch):
    """Starts a worker in a `form`ed team, with shorter waits."""
    monkeypatch.setattr("gradwire.team._PAUSES_TO_ANSWER", 12)
    monkeypatch.setattr("gradwire.team._RESTART_SECONDS", 0)
    with ExitStack() as stack:
        yield lambda team, name, via=client: stack.enter_context(closing(Place(via, team.id, name)))


def rate_of_round(team, step, **rates):
    replies = [team.send_later(name, step, 1, lr=lr) for name, lr in rates.items()]
    (lr,) = {reply.result()["lr"] for reply in replies}
    return lr


@pytest.mark.slow
def test_processes_that_are_killed_one_and_then_all(tmp_path, start):
    id = secrets.token_hex(8)

    def spawn(name):
        command = [sys.executable, "-c", WORKER.format(settings=SETTINGS), service.url, id, name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        process = stack.enter_context(subprocess.Popen(command, **pipes))
        stack.callback(process.kill)
        return process

    def take_step():
        for worker in workers:
            worker.stdin.write(b"\n")
        return {int(worker.stdout.readline()) for worker in workers}

    def restart(name):
        session = client.create(params := np.zeros(1), id=id, worker=name, **SETTINGS)
        return session, params, stack.enter_context(closing(Place(client, id, name)))

    def rewind_and_step(name):
        session, params, place = restart(name)
        assert place.call_after_restarts(FOREVER).team == "restarted"
        assert place.regroup().role == "founder"
        session.restore(saved)
        session.load(params)
        while not session.update(params, [10]).applied:
            assert params == [-1]
        return params[0]

    with Service(data=tmp_path) as service, Client(service.url) as client, ExitStack() as stack:
        a, b, c = workers = [spawn(name) for name in "abc"]
        assert take_step() == {1}
        saved = client.session(id).checkpoint()
        assert take_step() == {2}
        c.kill()
        assert restart("c")[2].call().team == "training"
        for worker in (a, b):
            worker.stdin.write(b"\n")
        wait_until(lambda: client.session(id).info()["roster"]["waiting_for"] == ["c"], "both wait")
        for worker in (a, b):
            worker.kill()
            worker.wait()
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(rewind_and_step, ["a", "c", "z"])) == [-11] * 3


def test_one_that_is_alive_answers_through_another_replica(form, start, replica_url):
    team = form("sync", count=2)
    with Client(replica_url) as elsewhere:
        start(team, "a", elsewhere)
        start(team, "b")
        team.round(0, a=0, b=0)
        team.patch(workers={"timeout_seconds": 0.01})
        before = team.roster()["members"]
        assert start(team, "b").call().team == "training"
        assert team.roster()["members"] == before


def test_threads_that_restart_apart_supersede_their_old_selves(form, start, monkeypatch):
    team = form("sync", count=2)
    for name in "ab":
        start(team, name)
    team.round(0, a=0, b=0)
    monkeypatch.setattr("gradwire.team._RESTART_SECONDS", FOREVER)
    with ThreadPoolExecutor(1) as pool:
        first = start(team, "a")
        assert first.call().team == "training"
        later = pool.submit(first.call_after_restarts)
        assert [start(team, "b").call().team, later.result().team] == ["restarted"] * 2


def test_a_team_that_is_collected_stops_answering(form, start, client):
    team = form("sync", count=2)
    before = set(threading.enumerate())
    place = Place(client, team.id, "a")
    (thread,) = {each for each in threading.enumerate() if each.name == "gradwire-roll"} - before
    start(team, "b")
    team.round(0, a=0, b=0)
    del place
    gc.collect()
    assert start(team, "b").call().silent == ["a"]
    wait_until(lambda: not thread.is_alive(), "its thread ends")


def test_silence_is_no_restart_and_a_late_answer_counts(form):
    team = form("sync", count=2)
    team.act("a", "paused", "start")
    team.round(0, a=0, b=0)
    team.act("b", "new", "start")
    team.act("b", "new", "call")
    roll = team.act("b", "new", "regroup")
    assert (roll["team"], roll["silent"], roll["role"]) == ("unknown", ["a"], "undecided")
    assert team.roll("a", "paused")["is_called"]
    assert not team.act("a", "paused", "answer")["is_called"]
    assert team.roll("b", "new")["team"] == "training"


def test_one_worker_that_keeps_crashing_under_new_names_is_no_team(form):
    team = form("sync", count=2)
    for name in "ab":
        team.act(name, "old", "start")
    team.round(0, a=0, b=0)
    for name in "xyz":
        team.act(name, "new", "start")
    assert team.act("z", "new", "call")["team"] == "unknown"
    team.act("y", "new", "answer")
    assert team.roll("z", "new")["team"] == "restarted"


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_waiting_step_answers_for_as_long_as_its_connection_is_open(form, start, url, hangs_up):
    team = form("sync", count=2)
    team.act("a", "deaf", "start")
    team.round(0, a=0, b=0)
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        step = {"worker": "a", "step": 1, "grads": {"w": [1]}}
        connection.request("POST", f"/v1/sessions/{team.id}/step", json.dumps(step))
        wait_until(lambda: team.states()["a"] == "waiting", "it waits")
        if hangs_up:
            connection.close()
        roll = start(team, "b").call()
    assert (roll.team, roll.is_round_stale) == (
        ("unknown", True) if hangs_up else ("training", False)
    )


def test_a_gradient_from_before_a_start_does_not_count_as_training(form, start):
    team = form("sync", count=2)
    waiting = team.enter("a", 0, 1)
    start(team, "a")
    team.send("b", 0, 1)
    assert waiting.result()["applied"]
    assert start(team, "b").call().team == "restarted"


@pytest.mark.parametrize("end", ["leaves", "is silent"])
def test_a_plain_caller_counts_as_training_until_it(form, start, end):
    team = form("sync", count=2)
    team.round(0, a=0, b=0)
    place = start(team, "b")
    assert place.call().team == "training"
    if end == "leaves":
        team.leave("a")
    else:
        team.patch(workers={"timeout_seconds": 0.001})
    assert place.call().team == "unknown"


def test_a_follower_does_not_set_the_rate(form, start):
    team = form("sync", count=3)
    assert rate_of_round(team, 0, a=2, b=3, c=4) == 2
    (place := start(team, "a")).join(is_caught_up=False)
    assert rate_of_round(team, 1, a=9, b=3, c=4) == 3
    assert rate_of_round(team, 2, a=9, b=None, c=None) == DESCENT["lr"]
    team.patch(workers={"quorum": 1, "grace_seconds": 0})
    assert rate_of_round(team, 3, c=5) == 5
    team.patch(ttl_seconds=999)
    assert rate_of_round(team, 4, a=9) == 5
    team.patch(optimizer={"lr": 6})
    assert rate_of_round(team, 5, a=9) == 6
    place.join(is_caught_up=True)
    assert rate_of_round(team, 6, a=9) == 9


def test_of_plain_callers_the_first_by_name_sets_the_rate_whenever_it_came(form):
    team = form("sync", count=2)
    team.round(0, b=0, c=0)
    team.leave("c")
    team.join("a")
    assert rate_of_round(team, 1, a=2, b=3) == 2


def test_in_ssp_nobody_waits_for_a_process_whose_place_was_taken(form):
    team = form("ssp", count=2, max_lead=2)
    for step, name in enumerate("abxy"):
        team.act(name, "t", "start")
        team.send(name, step, 1)
    for step, name in enumerate("xyxyxy", 4):
        assert team.send_later(name, step, 1).result(5)["applied"]


def test_an_idle_team_commits_nothing(form, start):
    team = form("sync", count=2)
    places = [start(team, name) for name in "ab"]
    team.round(0, a=0, b=0)
    before = team.call("GET")["updated_at"]
    time.sleep(0.6)
    assert all(place.look().is_current for place in places)
    assert team.call("GET")["updated_at"] == before


@pytest.mark.parametrize(("mode", "count"), [("sync", 2), ("async", None)])
def test_names_that_never_step_are_forgotten_only_past_the_teams_size(form, mode, count):
    team = form(mode, count=count)
    for name in range(65):
        team.act(str(name), "t", "start")
    assert [team.roll(name, "t")["is_current"] for name in (0, 1)] == [not count, True]


def test_bad_actions_are_refused(form, client):
    team = form("sync", count=1)
    assert problem(team.act("a", "not a token", "start")) == (422, "invalid")
    assert problem(team.act("a", "t", "hello")) == (422, "invalid")
    assert problem(team.act("a" * 9999, "t", "start")) == (413, "too-large")
    alone = client.create(np.zeros(1))
    with pytest.raises(NotFound, match="no workers"):
        Place(client, alone.id, "a")
    alone.delete()
