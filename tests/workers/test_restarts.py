"""A worker that has just started learns whether the others still train, and is the most junior."""

import gc
import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from gradwire import Client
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
def test_processes_that_are_killed_one_and_then_all(tmp_path):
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
        assert not place.is_training()
        began = time.monotonic()
        assert not place.is_training()
        assert time.monotonic() - began < 2
        assert place.leads()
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
        assert restart("c")[2].is_training()
        for worker in (a, b):
            worker.stdin.write(b"\n")
        wait_until(lambda: client.session(id).info()["roster"]["waiting_for"] == ["c"], "both wait")
        for worker in (a, b):
            worker.kill()
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(rewind_and_step, ["a", "y", "z"])) == [-11] * 3


def test_one_that_is_alive_answers_through_another_replica(form, start, replica_url):
    team = form("sync", count=2)
    with Client(replica_url) as elsewhere:
        start(team, "a", elsewhere)
        start(team, "b")
        team.round(0, a=0, b=0)
        team.patch(workers={"timeout_seconds": 0.01})
        before = team.roster()["members"]
        assert start(team, "b").is_training()
        assert team.roster()["members"] == before


def test_threads_that_restart_apart_supersede_their_old_selves(form, start, monkeypatch):
    team = form("sync", count=2)
    for name in "ab":
        start(team, name)
    team.round(0, a=0, b=0)
    monkeypatch.setattr("gradwire.team._RESTART_SECONDS", FOREVER)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(start(team, "a").is_training)
        wait_until(lambda: team.roll("a", "any")["answered"], "the old b has answered")
        assert [start(team, "b").is_training(), first.result()] == [False, False]


def test_a_team_that_is_collected_stops_answering(form, start, client):
    team = form("sync", count=2)
    before = set(threading.enumerate())
    place = Place(client, team.id, "a")
    (thread,) = {each for each in threading.enumerate() if each.name == "gradwire-roll"} - before
    start(team, "b")
    team.round(0, a=0, b=0)
    del place
    gc.collect()
    assert not start(team, "b").is_training()
    wait_until(lambda: not thread.is_alive(), "its thread ends")


def test_one_that_was_given_up_counts_again_once_it_answers(form):
    team = form("sync", count=2)
    team.say("a", "paused", "start")
    team.round(0, a=0, b=0)
    team.say("b", "new", "start")
    call = team.say("b", "new", "call")["calls"]
    roll = team.say("b", "new", "give_up", call=call)
    assert (roll["others"], roll["leads"]) == ("none", True)
    assert team.roll("a", "paused")["is_called"]
    assert not team.say("a", "paused", "here")["is_called"]
    roll = team.say("b", "new", "give_up", call=call)
    assert (roll["others"], roll["leads"]) == ("on_call", False)


def test_a_gradient_from_before_a_start_does_not_count_as_training(form, start):
    team = form("sync", count=2)
    waiting = team.enter("a", 0, 1)
    start(team, "a")
    team.send("b", 0, 1)
    assert waiting.result()["applied"]
    assert not start(team, "b").is_training()


@pytest.mark.parametrize("end", ["leaves", "is silent"])
def test_a_plain_caller_counts_as_training_until_it(form, start, end):
    team = form("sync", count=2)
    team.round(0, a=0, b=0)
    place = start(team, "b")
    assert place.is_training()
    if end == "leaves":
        team.leave("a")
    else:
        team.patch(workers={"timeout_seconds": 0.001})
    assert not place.is_training()


def test_a_restarted_worker_does_not_set_the_rate(form, start):
    team = form("sync", count=3)
    places = [start(team, name) for name in "abc"]
    assert rate_of_round(team, 0, a=2, b=3, c=4) == 2
    places[0] = start(team, "a")
    assert [place.leads() for place in places] == [False, True, True]
    assert rate_of_round(team, 1, a=9, b=3, c=4) == 3
    assert rate_of_round(team, 2, a=9, b=None, c=None) == DESCENT["lr"]
    team.patch(workers={"quorum": 1, "grace_seconds": 0})
    assert rate_of_round(team, 3, c=5) == 5
    assert rate_of_round(team, 4, a=9) == 5
    for name in "bc":
        team.leave(name)
    assert places[0].leads()
    assert rate_of_round(team, 5, a=9) == 9


def test_workers_that_start_between_the_same_updates_tie_across_a_restore(form, start, client):
    team = form("sync", count=2)
    saved = client.session(team.id).checkpoint()
    team.round(0, a=0, b=0)
    later = start(team, "b")
    client.session(team.id).restore(saved)
    assert [start(team, "a").leads(), later.leads()] == [True, True]
    assert rate_of_round(team, 2, a=2, b=3) == 2


def test_an_idle_team_commits_nothing(form, start):
    team = form("sync", count=2)
    places = [start(team, name) for name in "ab"]
    team.round(0, a=0, b=0)
    before = team.call("GET")["updated_at"]
    time.sleep(0.6)
    assert all(place.leads() for place in places)
    assert team.call("GET")["updated_at"] == before


def test_names_that_start_and_never_step_do_not_pile_up(form):
    team = form("async")
    for name in range(65):
        team.say(str(name), "t", "start")
    assert [team.roll(name, "t")["is_current"] for name in (0, 1)] == [False, True]


def test_bad_words_are_refused(form, client):
    team = form("sync", count=1)
    assert problem(team.say("a", "not a token", "start")) == (422, "invalid")
    assert problem(team.say("a", "t", "hello")) == (422, "invalid")
    assert problem(team.say("a" * 9999, "t", "start")) == (413, "too-large")
    alone = client.create(np.zeros(1))
    place = Place(client, alone.id, "a")
    assert (place.is_training(), place.leads()) == (False, True)
    alone.delete()
