"""As async, but nobody gets far ahead of the slowest."""

import time

import pytest

from tests.support.redis_servers import wait_until
from tests.workers.team import FOREVER, gist, problem


def run(team, worker, gradients):
    """Each must go in without a wait. Returns the session's step."""
    step = team.call("GET")["step"]
    for _ in range(gradients):
        _, step, *_ = gist(team.send(worker, step, 1))
    return step


def held_up_by(team, worker, step):
    """Who this worker's next gradient would wait for. It needs a quorum of everyone."""
    team.patch(workers={"timeout_seconds": 0.05})
    reply = team.send(worker, step, 1)
    team.patch(workers={"timeout_seconds": FOREVER})
    assert problem(reply) == (503, "workers-missing")
    return reply["missing"]


def test_a_worker_too_far_ahead_waits_for_the_slowest(form):
    team = form("ssp", count=2, max_lead=2)
    run(team, "a", 1)
    run(team, "b", 1)
    waiting = team.send_later("a", run(team, "a", 2), 100)
    time.sleep(0.2)
    assert not waiting.done()
    assert gist(team.send("b", 2, 10)) == (True, 5, "params", -14)
    assert (gist(waiting.result()), waiting.result()["staleness"]) == ((True, 6, "params", -114), 1)


def test_the_timeout_names_the_slowest_and_applies_nothing(form):
    team = form("ssp", count=3, quorum=3, max_lead=2)
    for worker in "abcb":
        run(team, worker, 1)
    step = run(team, "a", 2)
    assert held_up_by(team, "a", step) == ["c"]
    assert team.params() == {"w": [-6]}
    run(team, "c", 1)
    assert gist(team.send("a", step, 1)) == (True, 8, "params", -8)


def test_a_worker_that_starts_late_is_as_far_behind_as_it_is(form):
    team = form("ssp", count=2, quorum=2, max_lead=3)
    assert held_up_by(team, "a", run(team, "a", 3)) == []
    run(team, "b", 1)
    assert held_up_by(team, "a", run(team, "a", 1)) == ["b"]


def test_the_roster_shows_who_is_ahead_and_who_holds_them(form):
    team = form("ssp", count=3, quorum=3, max_lead=2)
    for worker in "abcab":
        run(team, worker, 1)
    assert (set(team.states().values()), team.roster()["waiting_for"]) == ({"active"}, [])
    run(team, "a", 1)
    assert team.states() == {"a": "ahead", "b": "active", "c": "active"}
    assert team.roster()["waiting_for"] == ["c"]
    run(team, "c", 1)
    assert (set(team.states().values()), team.roster()["waiting_for"]) == ({"active"}, [])


def test_a_resend_does_not_wait(form):
    team = form("ssp", count=2, max_lead=1)
    assert team.send("a", 0, 1) == team.send("a", 0, 1)


def test_a_worker_that_leaves_holds_nobody_up_and_returns_level(form):
    team = form("ssp", count=2, quorum=2, max_lead=2)
    run(team, "b", 1)
    waiting = team.send_later("a", run(team, "a", 3), 1)
    team.leave("b")
    assert gist(waiting.result()) == (True, 5, "params", -5)
    run(team, "a", 10)
    run(team, "b", 1)
    assert held_up_by(team, "a", run(team, "a", 3)) == ["b"]


def test_a_silent_worker_holds_nobody_up(form):
    team = form("ssp", count=2, max_lead=2, timeout_seconds=0.3)
    run(team, "b", 1)
    run(team, "a", 10)
    assert team.states()["b"] == "silent"


def test_a_worker_that_never_calls_is_given_up_on(form):
    team = form("ssp", count=2, max_lead=1, timeout_seconds=0.2)
    assert run(team, "a", 5) == 5


def test_a_wider_lead_frees_a_waiting_worker(form):
    team = form("ssp", count=2, max_lead=1)
    waiting = team.send_later("a", run(team, "a", 1), 1)
    team.patch(workers={"max_lead": 2})
    assert gist(waiting.result()) == (True, 2, "params", -2)


@pytest.mark.parametrize("late", ["b", "new"])
def test_one_that_comes_first_after_a_pause_is_not_a_whole_run_behind(form, late):
    team = form("ssp", count=2, max_lead=2, timeout_seconds=0.1)
    run(team, "b", 1)
    run(team, "a", 10)
    wait_until(lambda: set(team.states().values()) == {"silent"}, "both are silent")
    run(team, late, 1)
    team.patch(workers={"quorum": 2})
    assert run(team, "a", 1) == 13


def test_workers_added_to_a_long_run_start_within_the_bound(form):
    team = form("ssp", count=1, quorum=1, max_lead=2)
    run(team, "a", 10)
    team.patch(workers={"count": 2, "quorum": 2})
    run(team, "b", 1)
    assert held_up_by(team, "a", run(team, "a", 1)) == ["b"]


def test_a_worker_that_has_waited_past_the_timeout_is_still_shown_as_ahead(form):
    team = form("ssp", count=2, quorum=2, max_lead=1, timeout_seconds=0.05)
    run(team, "b", 1)
    assert problem(team.send("a", run(team, "a", 2), 1)) == (503, "workers-missing")
    assert (team.states()["a"], team.roster()["waiting_for"]) == ("ahead", ["b"])


@pytest.mark.parametrize("max_lead", [1, 2])
def test_workers_that_wait_for_a_dead_one_still_make_a_quorum(form, max_lead):
    team = form("ssp", count=3, quorum=2, max_lead=max_lead)
    for worker in "c" + "ab" * (1 + max_lead):
        step = run(team, worker, 1)
    team.patch(workers={"timeout_seconds": 0.05})
    wait_until(lambda: team.states()["c"] == "silent", "it is given up on")
    time.sleep(0.05)  # So that nobody has been heard from, as when both have waited.
    assert gist(team.send("a", step, 1))[0]
    assert problem(team.send("a", step + 1, 1)) == (503, "workers-missing")  # Alone, it is none.
