"""Workers join, leave, fall silent and return."""

import time

import pytest

from tests.support.redis_servers import wait_until
from tests.workers.team import FOREVER, gist, problem


def test_the_roster_shows_who_waits_for_whom(form):
    team = form("sync", count=3)
    assert team.roster() == {"members": [], "waiting_for": [], "unseen": 3}
    team.round(0, a=1, b=1, c=1)
    before = time.time()
    team.enter("b", 1, 1)
    roster = team.roster()
    assert (roster["waiting_for"], roster["unseen"]) == (["a", "c"], 0)
    assert [(m["name"], m["step"], m["gradients"], m["state"]) for m in roster["members"]] == [
        ("a", 0, 1, "active"),
        ("b", 1, 1, "waiting"),
        ("c", 0, 1, "active"),
    ]
    assert [before <= m["heard_at"] <= time.time() for m in roster["members"]] == [0, 1, 0]


def test_the_roster_shows_staleness_and_silence(form):
    team = form("async", timeout_seconds=0.1)
    for worker in "ab":
        team.send(worker, 0, 1)
    assert [member["staleness"] for member in team.roster()["members"]] == [0, 1]
    wait_until(lambda: team.states() == {"a": "silent", "b": "silent"}, "both are silent")


@pytest.mark.parametrize("name", ["b", "rack 1/é?&%2F#"])
def test_one_that_leaves_is_not_waited_for_until_it_returns(form, name):
    team = form("sync", count=2)
    team.round(0, a=0, **{name: 0})
    waiting = team.enter("a", 1, 2)
    assert team.leave(name) == team.leave(name) == {}
    assert gist(waiting.result()) == (True, 2, "deltas", -2)
    assert gist(team.send("a", 2, 2)) == (True, 3, "deltas", -2)
    assert team.states() == {"a": "active", name: "left"}
    assert gist(team.send(name, 1, 100)) == (False, 3, "params", -4)
    team.enter("a", 3, 2)
    assert gist(team.send(name, 3, 4)) == (True, 4, "deltas", -3)


def test_leaving_lowers_the_quorum_too(form):
    team = form("sync", count=3, quorum=2, grace_seconds=FOREVER)
    team.round(0, a=0, b=0, c=0)
    team.patch(workers={"grace_seconds": 0})
    waiting = team.enter("a", 1, 2)
    team.leave("c")
    assert gist(waiting.result()) == (True, 2, "deltas", -2)


def test_a_gradient_stays_in_the_round_when_its_worker_leaves(form):
    team = form("sync", count=3)
    waiting = team.enter("a", 0, 3)
    team.leave("a")
    team.enter("b", 0, 6)
    assert gist(team.send("c", 0, 9)) == gist(waiting.result()) == (True, 1, "deltas", -6)
    assert gist(team.round(1, b=2, c=4)[0]) == (True, 2, "deltas", -3)


def test_one_that_never_came_can_be_struck_off(form):
    team = form("sync", count=2)
    waiting = team.enter("alice", 0, 2)
    team.leave("bob")
    assert gist(waiting.result()) == (True, 1, "deltas", -2)
    slip = team.leave("alcie")
    assert problem(slip) == (404, "not-found")
    assert "did you mean 'alice'" in slip["detail"]


def test_a_replacement_may_have_a_new_name(form):
    team = form("sync", count=2)
    team.round(0, a=0, dead=0)
    for step in (1, 2):
        team.enter("a", step, 2)
        assert gist(team.send("new", step, 4)) == (True, step + 1, "deltas", -3)


def test_a_silent_worker_costs_one_timeout_and_is_waited_for_once_it_is_back(form):
    team = form("sync", count=2, quorum=1, grace_seconds=FOREVER)
    team.round(0, a=0, b=0)
    team.patch(workers={"timeout_seconds": 0.1})
    assert gist(team.send("a", 1, 2)) == (True, 2, "deltas", -2)
    assert team.states() == {"a": "active", "b": "silent"}
    assert gist(team.send("b", 1, 100)) == (False, 2, "params", -2)
    team.patch(workers={"timeout_seconds": FOREVER})
    team.enter("a", 2, 2)
    assert gist(team.send("b", 2, 4)) == (True, 3, "deltas", -3)


def test_a_lower_count_closes_the_round(form):
    team = form("sync", count=2)
    waiting = team.enter("a", 0, 2)
    team.patch(workers={"count": 1})
    assert gist(waiting.result()) == (True, 1, "deltas", -2)


@pytest.mark.parametrize(("leaver", "count"), [("new", 1), ("dead", 2)])
def test_only_a_worker_that_holds_a_place_lowers_the_count_by_leaving(form, leaver, count):
    team = form("sync", count=2)
    team.round(0, a=0, dead=0)
    team.round(1, a=0, new=0)
    team.leave(leaver)
    waiting = team.send_later("a", 2, 3) if count == 1 else team.enter("a", 2, 3)
    if count == 2:
        team.send("new", 2, 5)
    assert gist(waiting.result()) == (True, 3, "deltas", -2 - count)


def test_a_restore_does_not_bring_back_a_worker_that_left(form, http, url):
    team = form("sync", count=3)
    team.round(0, a=0, b=0, c=0)
    path = f"{url}/v1/sessions/{team.id}/checkpoint"
    checkpoint = http.get(path).content
    team.leave("c")
    waiting = team.enter("a", 1, 100)
    http.put(f"{path}?replace=true", content=checkpoint).raise_for_status()
    assert gist(waiting.result()) == (False, 2, "params", 0)
    assert gist(team.round(2, a=2, b=4)[0]) == (True, 3, "deltas", -3)


def test_a_worker_that_holds_a_round_past_the_timeout_is_silent(form):
    team = form("sync", count=2)
    team.round(0, a=0, b=0)
    team.patch(workers={"timeout_seconds": 0.05})
    assert team.send("a", 1, 1)["missing"] == ["b"]
    wait_until(lambda: team.states()["b"] == "silent", "it is silent")


def test_a_round_is_dropped_if_a_change_to_newton_leaves_it_short_of_a_hessian(form):
    team = form("sync", count=2)
    waiting = team.enter("a", 0, 1)
    team.patch(optimizer="newton")
    reply = team.send("b", 0, 1, hessian=[[1]])
    assert gist(reply) == gist(waiting.result()) == (False, 1, "deltas", 0)
    assert "no hessian" in reply["reason"]


@pytest.mark.parametrize("way", ["fork", "import"])
def test_a_copy_of_a_finished_run_waits_for_its_whole_count(form, http, url, way):
    team = form("sync", count=2)
    team.round(0, a=0, b=0)
    for worker in "ab":
        team.leave(worker)
    path = f"{url}/v1/sessions/{team.id}"
    if way == "fork":
        team.call("POST", "/fork", id=f"{team.id}-copy")
    else:
        http.put(f"{path}-copy/checkpoint", content=http.get(f"{path}/checkpoint").content)
    team.call("DELETE")
    team.id += "-copy"
    assert team.roster() == {"members": [], "waiting_for": [], "unseen": 2}
    team.enter("a", 1, 1)
    assert gist(team.send("b", 1, 3)) == (True, 2, "deltas", -2)


def test_a_gradient_resent_to_a_copy_does_not_count_again(form):
    team = form("async")
    team.send("a", 0, 1)
    team.call("POST", "/fork", id=f"{team.id}-copy")
    team.call("DELETE")
    team.id += "-copy"
    assert gist(team.send("a", 0, 1)) == (False, 1, "params", -1)
