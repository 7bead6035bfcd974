"""Many clients, a few at a time."""

import itertools
from contextlib import closing

import pytest

from tests.support.redis_servers import wait_until
from tests.support.service import Service
from tests.workers.team import FOREVER, Team, gist, problem


def drop_off(team, worker, step, grads, **fields):
    return team.send(worker, step, grads, wait=False, **fields)


def pending(step):
    return {"step": step, "applied": False, "pending": True}


def test_clients_send_one_after_another_and_the_last_closes_the_round(form):
    team = form("population", count=3)
    assert drop_off(team, "a", 0, 3) == drop_off(team, "b", 0, 6) == pending(0)
    assert team.roster()["unseen"] == 1
    reply = drop_off(team, "c", 0, 9)
    assert reply == {"step": 1, "applied": True, "pending": False, "lr": 1, "grad_norm": 6}
    assert team.params() == {"w": [-6]}
    assert team.states() == dict.fromkeys("abc", "away")
    assert drop_off(team, "a", 0, 3) == reply
    assert gist(team.send("a", 0, 3)) == (True, 1, "deltas", -6)


def test_a_client_may_wait_for_a_round_that_others_only_send_to(form):
    team = form("population", count=2)
    waiting = team.enter("a", 0, 2)
    assert team.roster()["waiting_for"] == []
    drop_off(team, "b", 0, 4)
    assert gist(waiting.result()) == (True, 1, "deltas", -3)


def test_the_roster_holds_two_rounds_and_a_forgotten_resend_does_not_count(form):
    team = form("population", count=2)
    for step, client in itertools.product(range(20), "ab"):
        drop_off(team, f"{client}{step}", step, 1)
    assert list(team.states()) == ["a18", "a19", "b18", "b19"]
    assert gist(team.send("a0", 0, 1)) == (False, 20, "params", -20)
    assert "closed before" in drop_off(team, "late", 19, 1)["reason"]
    assert list(team.states()) == ["a18", "a19", "b18", "b19"]


def test_a_clients_first_gradient_in_a_round_stands(form):
    team = form("population", count=2)
    assert drop_off(team, "a", 0, 2) == drop_off(team, "a", 0, 2) == pending(0)
    second = drop_off(team, "a", 0, 100)
    assert (second["applied"], second["pending"]) == (False, False)
    drop_off(team, "b", 0, 4)
    assert team.params() == {"w": [-3]}


def test_joining_and_leaving_change_nothing_and_there_is_no_roll_call(form):
    team = form("population", count=2)
    drop_off(team, "a", 0, 2)
    assert team.leave("a") == team.leave("stranger") == team.join("other") == {}
    assert (team.call("GET")["step"], team.states()) == (0, {"a": "waiting"})
    assert problem(team.act("a", "token", "start")) == (422, "invalid")
    assert drop_off(team, "b", 0, 4)["step"] == 1


LOOKS = {
    "params": lambda team: team.call("GET", "/params")["step"],
    "session": lambda team: team.call("GET")["step"],
    "history": lambda team: len(team.call("GET", "/history")["points"]),
    "late step": lambda team: drop_off(team, "late", 0, 100)["step"],
}


@pytest.mark.parametrize("look", LOOKS)
def test_a_round_that_is_due_closes_though_nobody_waits_in_it(form, look):
    team = form("population", count=3, quorum=2, grace_seconds=FOREVER)
    assert drop_off(team, "a", 0, 2) == drop_off(team, "b", 0, 4) == pending(0)
    assert team.params() == {"w": [0]}
    team.patch(workers={"grace_seconds": 0})
    assert LOOKS[look](team) == 1
    assert team.params() == {"w": [-3]}


def test_the_grace_runs_out_by_itself(form):
    team = form("population", count=3, quorum=1, grace_seconds=0.05)
    drop_off(team, "a", 0, 2)
    wait_until(lambda: team.params() == {"w": [-2]}, "the round closes")


def test_a_round_without_a_quorum_stays_open_until_it_is_closed_on_request(form):
    team = form("population", count=3, timeout_seconds=0.05)
    assert team.call("POST", "/close", step=0) == {"step": 0}
    reply = team.send("a", 0, 2)
    assert (problem(reply), reply["missing"]) == ((503, "workers-missing"), [])
    assert "2 more of the population" in reply["detail"]
    assert problem(team.call("POST", "/close", step=1)) == (409, "step-conflict")
    assert team.call("POST", "/close", step=0) == {"step": 1}
    drop_off(team, "b", 1, 100)
    assert team.call("POST", "/close", step=0) == {"step": 1}
    assert team.params() == {"w": [-2]}


def test_the_bits_do_not_depend_on_who_came_first(form):
    results = []
    for order in itertools.permutations({"a": 1e16, "b": 1, "c": -1e16}.items()):
        team = form("population", count=3)
        for client, gradient in order:
            drop_off(team, client, 0, gradient)
        results.append(team.params())
    assert results == results[:1] * 6


def test_a_raw_reply_has_no_body(form, http, url):
    team = form("population", count=2)
    reply = http.post(
        f"{url}/v1/sessions/{team.id}/step?worker=a&step=0&wait=false",
        content=bytes(8),
        headers={"Content-Type": "application/octet-stream"},
    )
    fields = [reply.headers[f"gradwire-{name}"] for name in ("body", "pending", "step")]
    assert (fields, reply.content) == (["none", "true", "0"], b"")


def test_async_clients_can_send_and_go_too(form):
    team = form("async", settings={"accumulate": 2})
    assert drop_off(team, "a", 0, 2) == {
        "step": 1,
        "applied": True,
        "pending": False,
        "staleness": 0,
    }
    drop_off(team, "b", 0, 4)
    assert team.params() == {"w": [-3]}


@pytest.mark.parametrize("workers", [{"mode": "sync"}, {"mode": "ssp", "max_lead": 1}])
def test_a_team_must_wait_and_cannot_close_rounds_on_request(form, workers):
    team = form(**workers, count=2)
    assert problem(drop_off(team, "a", 0, 1)) == (422, "invalid")
    assert problem(team.call("POST", "/close", step=0)) == (422, "invalid")


@pytest.mark.parametrize("settings", [{"stop": {"gtol": 1}}, {"optimizer": "lbfgs"}])
def test_what_needs_one_loss_is_refused_at_creation(http, url, settings):
    body = {"params": {"w": [0]}, "workers": {"mode": "population", "count": 2}, **settings}
    reply = http.post(f"{url}/v1/sessions", json=body).json()
    assert problem(reply) == (422, "invalid")
    assert "cannot be used with" in reply["detail"]


@pytest.mark.parametrize("leaves", [False, True])
def test_a_sync_team_of_ever_new_names_stays_small(form, leaves):
    team = form("sync", count=2)
    for step in range(40):
        replies = team.round(step, **{f"a{step}": 1, f"b{step}": 1})
        assert [gist(reply) for reply in replies] == [(True, step + 1, "deltas", -1)] * 2
        for client in "ab" * leaves:
            team.leave(f"{client}{step}")
    assert len(team.states()) == 2 * 2 + 64
    team.enter("last", 40, 1)
    assert len(team.roster()["waiting_for"]) <= 1


@pytest.mark.slow
def test_an_open_round_survives_a_kill_and_is_closed_by_another_replica(http, redis):
    with (
        Service(redis=redis.url) as first,
        Service(redis=redis.url) as second,
        closing(Team(http, second.url, "population", count=3, quorum=2, grace_seconds=600)) as team,
    ):
        for step, client in itertools.product(range(4), "abc"):
            drop_off(team, f"{client}{step}", step, 1, url=first.url)
        drop_off(team, "a", 4, 2, url=first.url)
        drop_off(team, "b", 4, 4, url=first.url)
        first.kill()
        assert not drop_off(team, "a0", 0, 1)["applied"]
        assert drop_off(team, "a", 4, 2) == pending(4)
        team.patch(workers={"grace_seconds": 0})
        assert team.params() == {"w": [-7]}
