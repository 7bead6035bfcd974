"""Gradients that are applied as they come."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.workers.team import gist


def run_ahead(team, steps):
    for step in range(steps):
        assert team.send("fast", step, 1)["staleness"] == 0


@pytest.mark.parametrize(
    ("scaling", "share"), [(None, 1), ("inverse", 1 / 4), (True, 1 / 4), ("inverse_sqrt", 1 / 2)]
)
def test_staleness_is_reported_and_scales_the_gradient(form, scaling, share):
    team = form("async", staleness_scaling=scaling)
    run_ahead(team, 3)
    reply = team.send("slow", 0, 16)
    assert (gist(reply), reply["staleness"]) == ((True, 4, "params", -3 - 16 * share), 3)
    assert [point["staleness"] for point in team.call("GET", "/history")["points"]] == [0, 0, 0, 3]


@pytest.mark.parametrize("workers", [{}, {"count": 3, "max_lead": 9}], ids=["async", "ssp"])
def test_a_gradient_past_max_staleness_is_not_applied(form, workers):
    team = form("ssp" if workers else "async", max_staleness=2, **workers)
    run_ahead(team, 2)
    assert gist(team.send("in time", 0, 10)) == (True, 3, "params", -12)
    reply = team.send("late", 0, 100)
    assert (gist(reply), reply["staleness"]) == ((False, 3, "params", -12), 3)
    assert "max_staleness is 2" in reply["reason"]
    team.patch(workers={"max_staleness": None})
    assert team.send("late", 0, 100) == reply
    assert gist(team.send("late", 3, 100)) == (True, 4, "params", -112)


def test_a_resend_applies_nothing_and_brings_the_current_params(form):
    team = form("async")
    reply = team.send("a", 0, 1)
    assert team.send("a", 0, 1) == reply
    team.send("b", 0, 10)
    assert gist(team.send("a", 0, 1)) == (True, 2, "params", -11)
    assert gist(team.send("a", 0, 100)) == (False, 2, "params", -11)
    team.send("a", 2, 100)
    assert gist(team.send("a", 0, 1)) == (False, 3, "params", -111)


def test_fedbuff_updates_on_a_buffer_and_counts_staleness_in_updates(form):
    team = form("async", staleness_scaling="inverse", settings={"accumulate": 2})
    replies = [
        team.send("a", 0, 2),
        team.send("b", 0, 6),
        team.send("c", 0, 16),
        team.send("b", 2, 4, weight=3),
    ]
    assert [reply["staleness"] for reply in replies] == [0, 0, 1, 0]
    assert [reply["params"]["w"] for reply in replies] == [[0], [-4], [-4], [-4 - (8 + 12) / 4]]
    assert team.call("GET")["updates"] == 2


def test_the_schedule_counts_the_updates_of_all_workers(form):
    halving = {"name": "exponential", "steps": 1, "factor": 0.5}
    team = form("async", settings={"schedule": halving})
    assert [team.send(worker, 0, 1)["lr"] for worker in "abc"] == [1, 0.5, 0.25]


def test_partial_and_sparse_gradients_get_all_the_params(form):
    team = form("async", {"w": [0], "table": [[0], [0]]})
    team.send("a", 0, {"w": [1]})
    reply = team.send("b", 0, {"table": {"indices": [1], "values": [[2]]}})
    assert reply["params"] == {"w": [-1], "table": [[0], [-2]]}


def test_a_gradient_from_before_new_parameters_is_not_applied(form):
    team = form("async")
    team.call("PUT", "/params", params={"w": [50]})
    assert gist(team.send("a", 0, 1)) == (False, 1, "params", 50)


def test_each_reply_in_a_crowd_shows_the_params_of_its_own_step(form):
    team = form("async")

    def work(worker):
        replies = [{"step": 0}]
        for _ in range(20):
            replies.append(team.send(worker, replies[-1]["step"], 1))
        return [gist(reply) for reply in replies[1:]]

    with ThreadPoolExecutor(6) as pool:
        seen = sorted(reply for replies in pool.map(work, "abcdef") for reply in replies)
    assert seen == [(True, step, "params", -step) for step in range(1, 121)]
