"""Rounds: what they compute, and when they close."""

import itertools
import time

import pytest

from tests.workers.team import FOREVER, gist, problem


@pytest.mark.parametrize(("reduce", "delta"), [("mean", -7), ("sum", -28)])
def test_a_round_is_one_update_on_the_weighted_gradients(form, reduce, delta):
    team = form("sync", count=2, settings={"reduce": reduce})
    first = team.enter("a", 0, 4, weight=1, loss=1)
    second = team.send("b", 0, 8, weight=3, loss=5)
    assert first.result() == second
    assert gist(second) == (True, 1, "deltas", delta)
    assert [point["loss"] for point in team.call("GET", "/history")["points"]] == [4]


def test_the_clip_sees_the_combined_gradient(form):
    team = form("sync", count=2, settings={"clip": {"value": 3}})
    reply, _ = team.round(0, a=10, b=-2)
    assert (gist(reply), reply["grad_norm"]) == ((True, 1, "deltas", -3), 4)


def test_the_bits_do_not_depend_on_who_came_first(form):
    grads = {"a": 1e16, "b": 1.0, "c": -1e16}
    orders = list(itertools.permutations(grads))
    assert len({grads[x] + grads[y] + grads[z] for x, y, z in orders}) > 1
    results = set()
    for *early, last in orders:
        team = form("sync", count=3, settings={"reduce": "sum"})
        for worker in early:
            team.enter(worker, 0, grads[worker])
        results.add(gist(team.send(last, 0, grads[last])))
    assert len(results) == 1


def test_a_workers_first_gradient_stands(form):
    team = form("sync", count=2)
    first = team.enter("a", 0, 2)
    second_thoughts = team.send_later("a", 0, 100)
    assert gist(team.send("b", 0, 4)) == gist(first.result()) == (True, 1, "deltas", -3)
    assert gist(second_thoughts.result()) == (False, 1, "deltas", -3)
    assert "already sent" in second_thoughts.result()["reason"]


def test_a_resend_gets_the_same_reply_until_the_session_moves_on(form):
    team = form("sync", count=2, quorum=1, grace_seconds=FOREVER)
    waiting, again = team.enter("a", 0, 2), team.send_later("a", 0, 2)
    reply = team.send("b", 0, 4)
    assert waiting.result() == again.result() == team.send("a", 0, 2) == reply
    team.patch(workers={"grace_seconds": 0})
    team.send("b", 1, 10)
    assert gist(team.send("a", 0, 2)) == (True, 2, "params", -13)


def test_a_copy_of_an_old_request_changes_nothing(form):
    team = form("sync", count=2)
    team.round(0, a=2, b=4)
    waiting = team.enter("a", 1, 6)
    assert gist(team.send("a", 0, 2)) == (False, 1, "params", -3)
    assert gist(team.send("b", 1, 8)) == gist(waiting.result()) == (True, 2, "deltas", -7)


def test_a_worker_in_the_grace_period_is_counted(form):
    team = form("sync", count=3, quorum=2, grace_seconds=FOREVER)
    team.enter("a", 0, 3)
    team.enter("b", 0, 6)
    assert gist(team.send("c", 0, 9)) == (True, 1, "deltas", -6)


def test_a_quorum_goes_on_after_the_grace_and_the_late_worker_gets_params(form):
    team = form("sync", count=3, quorum=2, grace_seconds=0.3)
    first = team.enter("a", 0, 2)
    time.sleep(0.3)  # The grace counts from the quorum, not from the first gradient.
    began = time.time()
    assert gist(team.send("b", 0, 4)) == gist(first.result()) == (True, 1, "deltas", -3)
    assert time.time() - began >= 0.3
    late = team.send("c", 0, 100)
    assert (gist(late), team.send("c", 0, 100)) == ((False, 1, "params", -3), late)
    assert "closed before" in late["reason"]
    team.enter("c", 1, 10)
    assert gist(team.send("a", 1, 2)) == (True, 2, "deltas", -6)


def test_without_a_quorum_the_timeout_names_who_is_missing_and_keeps_the_gradient(form):
    team = form("sync", count=3)
    team.round(0, a=0, b=0, c=0)
    team.patch(workers={"count": 4, "timeout_seconds": 0.1})
    reply = team.send("a", 1, 4)
    assert (problem(reply), reply["missing"]) == ((503, "workers-missing"), ["b", "c"])
    assert "'b', 'c', 1 that never called" in reply["detail"]
    team.patch(workers={"timeout_seconds": FOREVER})
    team.round(1, b=8, c=12, d=16)
    assert gist(team.send("a", 1, 4)) == (True, 2, "deltas", -10)


def test_the_timeout_cuts_a_longer_grace_short(form):
    team = form("sync", count=2, quorum=1, grace_seconds=FOREVER, timeout_seconds=0.1)
    assert gist(team.send("a", 0, 2)) == (True, 1, "deltas", -2)


def test_rounds_accumulate(form):
    team = form("sync", count=2, settings={"accumulate": 2})
    assert [gist(reply) for reply in team.round(0, a=1, b=3)] == [(True, 1, "deltas", 0)] * 2
    assert [gist(reply) for reply in team.round(1, a=5, b=7)] == [(True, 2, "deltas", -4)] * 2


def test_a_worker_of_no_weight_keeps_up_without_counting(form):
    team = form("sync", count=2)
    idle = team.enter("a", 0, 100, weight=0)
    assert gist(team.send("b", 0, 2)) == gist(idle.result()) == (True, 1, "deltas", -2)
    idle = team.enter("a", 1, 100, weight=0)
    assert gist(team.send("b", 1, 2, weight=0)) == gist(idle.result()) == (False, 2, "deltas", 0)


def test_of_the_workers_own_rates_the_first_by_name_is_used(form):
    team = form("sync", count=2)
    team.enter("b", 0, 2, lr=10)
    assert gist(team.send("a", 0, 2, lr=3)) == (True, 1, "deltas", -6)


def test_a_tensor_that_only_some_send_is_zero_from_the_others(form):
    adam = {"name": "adamw", "lr": 1, "eps": 0, "weight_decay": 0.5}
    params = {"w": [0], "some": [0], "none": [8]}
    team = form("sync", params, {"optimizer": adam}, count=2)
    first, second = team.round(0, a={"w": [3], "some": [8]}, b={"w": [3], "none": None})
    assert first == second
    assert first["grad_norm"] == 5
    assert team.params() == {"w": [pytest.approx(-1)], "some": [pytest.approx(-1)], "none": [8]}


def test_sparse_rows_combine_with_each_other_and_with_a_dense_gradient(form):
    def rows(**values):
        return {"w": {"indices": [int(k[1:]) for k in values], "values": [*values.values()]}}

    team = form("sync", {"w": [[0]] * 4}, count=2)
    for reply in team.round(0, a=rows(r3=[2], r1=[4]), b=rows(r1=[8])):
        assert reply["deltas"] == rows(r1=[-6], r3=[-1])
    for reply in team.round(1, a=rows(r2=[4]), b={"w": [[2]] * 4}):
        assert reply["deltas"] == {"w": [[-1], [-1], [-3], [-1]]}
    assert team.params() == {"w": [[-1], [-7], [-3], [-2]]}


def test_newton_steps_on_the_weighted_hessian(form):
    team = form("sync", count=2, settings={"optimizer": "newton"})
    team.enter("a", 0, 4, hessian=[[1]])
    reply = team.send("b", 0, 20, hessian=[[5]], weight=3)
    assert gist(reply) == (True, 1, "deltas", pytest.approx(-16 / 4))


def test_new_parameters_end_the_open_round(form):
    team = form("sync", count=2)
    waiting = team.enter("a", 0, 2)
    team.call("PUT", "/params", params={"w": [50]})
    assert gist(waiting.result()) == gist(team.send("b", 0, 2)) == (False, 1, "params", 50)
    assert gist(team.round(1, a=4, b=6)[0]) == (True, 2, "deltas", -5)


def test_a_fork_of_an_open_round_takes_its_gradients_afresh(form):
    team, copy = form("sync", count=2), form("sync", count=2)
    copy.call("DELETE")
    team.enter("a", 0, 2)
    team.call("POST", "/fork", id=copy.id)
    assert gist(copy.round(0, a=10, b=20)[0]) == (True, 1, "deltas", -15)
    assert gist(team.send("b", 0, 4)) == (True, 1, "deltas", -3)


def test_deleting_the_session_ends_the_wait(form):
    team = form("sync", count=2)
    waiting = team.enter("a", 0, 2)
    team.call("DELETE")
    assert problem(waiting.result()) == (404, "not-found")
