"""A team stays a team: joining undoes leaving, and once all have left, `count` are awaited anew."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest

from gradwire import Client, LocalRounds
from tests.support.proxy import Proxy
from tests.support.redis_servers import wait_until
from tests.workers.team import DESCENT, FOREVER, gist, problem, together

SYNC = {"mode": "sync", "count": 3}


def finished(form, mode="sync", **workers):
    team = form(mode, count=3, **workers)
    team.round(0, a=0, b=0, c=0)
    for worker in "abc":
        team.leave(worker)
    return team


@pytest.mark.parametrize("names", ["abc", "xyz", "cxa"])
def test_after_all_have_left_a_round_waits_for_the_full_count(form, names):
    team = finished(form)
    assert team.roster()["unseen"] == 3
    for step in (1, 2):
        team.enter(names[0], step, 3)
        team.enter(names[1], step, 6)
        assert gist(team.send(names[2], step, 9)) == (True, step + 1, "deltas", -6)


def test_so_it_does_if_one_of_them_had_died(form):
    team = form("sync", count=3, quorum=2, grace_seconds=0)
    team.patch(workers={"grace_seconds": FOREVER})
    team.round(0, a=0, b=0, dead=0)
    team.patch(workers={"timeout_seconds": 0.2, "grace_seconds": 0})
    team.round(1, a=0, b=0)
    for worker in "ab":
        team.leave(worker)
    wait_until(lambda: team.states()["dead"] == "silent", "it is silent")
    assert problem(team.send("a", 2, 1)) == (503, "workers-missing")


def test_so_it_does_if_one_of_them_never_came(form):
    team = form("sync", count=3, quorum=2, grace_seconds=0)
    team.round(0, a=0, b=0)
    for worker in "ab":
        team.leave(worker)
    team.enter("a", 1, 2)
    assert gist(team.send("b", 1, 4)) == (True, 2, "deltas", -3)


def test_the_next_team_can_do_without_one_of_the_last(form):
    team = finished(form)
    waiting = team.enter("a", 1, 2)
    team.enter("b", 1, 4)
    team.leave("c")
    assert gist(waiting.result()) == (True, 2, "deltas", -3)


def test_a_repeated_leaving_does_not_shrink_the_next_team(form):
    team = finished(form)
    team.leave("c")
    team.enter("a", 1, 3)
    team.enter("b", 1, 6)
    assert gist(team.send("c", 1, 9)) == (True, 2, "deltas", -6)


def test_the_last_gradient_of_a_finished_team_is_still_known(form):
    team = finished(form)
    assert gist(team.send("a", 0, 0)) == (True, 1, "deltas", 0)
    assert set(team.states().values()) == {"left"}


def test_the_next_ssp_team_starts_level_and_waits_for_all(form):
    team = finished(form, "ssp", max_lead=2)
    for step in (3, 4):
        assert team.send("a", step, 1)["applied"]
    team.patch(workers={"timeout_seconds": 0.2, "quorum": 3})
    assert problem(team.send("a", 5, 1)) == (503, "workers-missing")


def test_a_waiting_ssp_gradient_does_not_bring_back_a_worker_that_left(form):
    team = form("ssp", count=2, max_lead=1)
    team.send("a", 0, 1)
    team.send("b", 1, 0)
    team.send("a", 2, 0)
    team.leave("a")
    waiting = team.send_later("a", 3, 100)
    wait_until(
        lambda: team.states() == {"a": "ahead", "b": "active"}, "it has joined again, and waits"
    )
    team.leave("a")
    assert gist(waiting.result()) == (False, 3, "params", -1)
    assert team.states() == {"a": "left", "b": "active"}


@pytest.mark.parametrize("name", ["b", "new"])
def test_joining_undoes_leaving(form, name):
    team = form("sync", count=2)
    team.round(0, a=0, b=0)
    team.leave("b")
    team.send("a", 1, 0)
    assert team.join(name) == team.join(name) == {}
    team.enter("a", 2, 2)
    assert team.roster()["waiting_for"] == [name]
    assert gist(team.send(name, 2, 4)) == (True, 3, "deltas", -3)


def test_a_late_copy_of_a_leaving_does_not_undo_the_joining(form, http, url):
    team = form("sync", count=2)
    team.round(0, a=0, b=0)
    path = f"{url}/v1/sessions/{team.id}/workers/b"
    for method, key in [("DELETE", "first"), ("PUT", "second"), ("DELETE", "first")]:
        assert http.request(method, path, headers={"Idempotency-Key": key}).status_code == 204
    assert team.states() == {"a": "active", "b": "active"}


def test_a_round_waits_for_those_that_leave_and_come_back_one_by_one(form):
    team = form("sync", count=2)
    team.round(0, a=0, b=0)
    team.leave("a")
    waiting = team.enter("a", 1, 2)
    team.leave("b")
    assert gist(team.send("b", 1, 4)) == gist(waiting.result()) == (True, 2, "deltas", -3)


@pytest.mark.parametrize("order", ["cab", "acb"])
def test_a_rerun_waits_for_all_though_one_died_before_it_could_leave(form, order):
    team = form("sync", count=3)
    team.round(0, a=0, b=0, c=0)
    for worker in "ab":
        team.leave(worker)
    for worker in order[:2]:
        team.join(worker)
        team.enter(worker, 1, 3)
    team.join(order[2])
    assert gist(team.send(order[2], 1, 6)) == (True, 2, "deltas", -4)


def test_one_that_has_gone_on_alone_is_not_held_up_by_joining_again(form):
    team = form("sync", count=2)
    team.round(0, a=0, b=0)
    team.leave("b")
    for step in (1, 2):
        assert team.send("a", step, 1)["applied"]
        team.join("a")


@pytest.mark.parametrize("leavers", ["bc", "bca"])
def test_a_round_that_was_given_up_does_not_put_the_rerun_out_of_step(form, leavers):
    team = form("sync", count=3)
    team.round(0, a=0, b=0, c=0)
    team.patch(workers={"timeout_seconds": 0.05})
    assert {problem(reply)[0] for reply in team.round(1, b=100, c=100)} == {503}
    for worker in leavers:
        team.leave(worker)
    team.join("a")
    team.patch(workers={"timeout_seconds": FOREVER})
    step = team.call("GET")["step"]
    for worker in "ab":
        team.enter(worker, step, 3)
    assert gist(team.send("c", step, 6)) == (True, step + 1, "deltas", -4)
    assert team.params() == {"w": [-4]}


def test_a_late_copy_of_a_joining_that_changed_nothing_still_does_not(form, http, url):
    team = form("sync", count=2)
    team.round(0, a=0, b=0)
    path = f"{url}/v1/sessions/{team.id}/workers/b"
    for method, key in [("PUT", "first"), ("DELETE", "second"), ("PUT", "first")]:
        assert http.request(method, path, headers={"Idempotency-Key": key}).status_code == 204
    assert team.states() == {"a": "active", "b": "left"}


def test_those_that_do_not_come_back_are_waited_for_only_once(form):
    team = form("sync", count=2)
    team.round(0, a=0, b=0)
    team.patch(workers={"timeout_seconds": 0.1})
    team.leave("a")
    team.join("a")
    team.leave("b")
    assert gist(team.send("a", 1, 2)) == (True, 2, "deltas", -2)


@pytest.mark.parametrize("name", ["rack\n1", "a\n", "\r\n", "a/", "é /?#%"])
def test_any_name_can_leave_and_join(form, name):
    team = form("sync", count=2)
    team.round(0, a=0, **{name: 0})
    assert team.leave(name) == {}
    assert team.states() == {"a": "active", name: "left"}
    assert team.call("PUT", f"/workers/{quote(name, safe='')}") == {}
    assert team.states() == {"a": "active", name: "active"}


def train(client, id, name, steps):
    params = np.zeros(2)
    session = client.create(params, id=id, worker=name, workers=SYNC, optimizer=DESCENT)
    applied = sum(session.update(params, [1, len(name)]).applied for _ in range(steps))
    session.leave()
    return applied, tuple(params)


def test_the_same_command_again_with_workers_that_start_apart(client):
    id, names = secrets.token_hex(8), ["a", "bb", "ccc"]

    def has_gone_as_far_as_it_can(name, run):
        members = client.session(id).info()["roster"]["members"]
        return run.done() or {m["name"]: m["state"] for m in members}[name] == "waiting"

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: train(client, id, name, 20), names))
        runs = []
        for name in names:
            runs.append(run := pool.submit(train, client, id, name, 20))
            wait_until(lambda: has_gone_as_far_as_it_can(name, run), "it waits")  # noqa: B023
    assert {run.result() for run in runs} == {(20, (-40, -80))}
    assert client.session(id).info()["updates"] == 40


@pytest.mark.slow
@pytest.mark.parametrize("names", ["same", "new"])
@pytest.mark.parametrize("in_step", [True, False])
def test_clients_that_leave_after_each_round_lose_no_gradient(client, names, in_step):
    barrier = threading.Barrier(3 if in_step else 1, timeout=60)

    def work(id, rank):
        applied = 0
        for round in range(30):
            name = f"{rank}-{round:02}" if names == "new" else str(rank)
            applied += train(client, id, name, 1)[0]
            barrier.wait()
        return applied, id

    results = together(work, 3)
    assert [applied for applied, _ in results] == [30] * 3
    assert client.session(results[0][1]).info()["updates"] == 30


def test_a_creator_whose_reply_is_lost_catches_up_with_the_others(service, client):
    workers = {"mode": "sync", "count": 2, "quorum": 1, "grace_seconds": 0}
    settings = {"id": secrets.token_hex(8), "workers": workers, "optimizer": DESCENT}

    def lose_reply_while_another_trains(exchange):
        exchange.forward()
        other = client.create(theirs := np.zeros(1), worker="b", **settings)
        for _ in range(3):
            other.update(theirs, [1])
        exchange.hang_up()

    with Proxy(service.port) as proxy, Client(proxy.url) as unlucky:
        proxy.once(lose_reply_while_another_trains, "/params")
        session = unlucky.create(params := np.zeros(1), worker="a", **settings)
        for _ in range(2):
            session.update(params, [1])
        assert params == session.params()


def test_a_joiner_that_updates_other_arrays_than_it_joined_with_is_put_right(client):
    first = client.create(theirs := np.zeros(1), id=secrets.token_hex(8), optimizer=DESCENT)
    first.update(theirs, [5])
    second = client.create((mine := np.zeros(1)).copy(), id=first.id, optimizer=DESCENT)
    assert (second.update(mine, [1]).applied, mine) == (False, [-5])


def test_local_rounds_do_not_take_new_parameters_for_training(client):
    model = {"w": np.zeros(1)}
    rounds = LocalRounds(client, model, workers={"mode": "sync", "count": 1}, worker=0)
    model["w"][:] = 10
    rounds.session.set_params(model)
    model["w"] += 1
    rounds.sync()
    assert model["w"] == [11]
