"""Workers that restart, alone or all together, and changes that reach them at different times."""

import copy
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradwire import Client, Conflict, WorkersMissing
from gradwire.torch import RemoteOptimizer
from tests.support.proxy import relay
from tests.support.redis_servers import wait_until
from tests.torch_adapter.teams import (
    ASYNC,
    INPUTS,
    SHARDS,
    alone,
    assert_all_match,
    fit,
    join,
    team,
    together,
)
from tests.torch_adapter.teams import quick_roll_calls as quick_roll_calls
from tests.torch_adapter.twins import ADAMW, assert_close, assert_same, perceptron, train


def deafen(optimizer):
    """It answers no roll call, as if its process were dead or paused."""
    optimizer._remote.adapter.team.close()


def saved(member):
    return copy.deepcopy([each.state_dict() for each in member])


def load(member, checkpoint):
    for target, state in zip(member, copy.deepcopy(checkpoint), strict=True):
        target.load_state_dict(state)
    return member


def fit_all(members, steps):
    """Each steps in a thread of its own, on its shard."""
    with ThreadPoolExecutor(len(members)) as pool:
        list(pool.map(lambda member, shard: fit(*member, shard, steps), members, SHARDS))


def rates(optimizer):
    return [point["lr"] / ADAMW["lr"] for point in optimizer.session().history()]


def test_a_silent_survivor_is_not_set_back(client, caplog):
    fit_all(members := team(client, 2), 3)
    survivor, session = members[0], members[0][1].session()
    deafen(survivor[1])
    restarted = join(client, session.id, 1, 2, resume=False)
    session.patch(workers={"timeout_seconds": 0.1})
    with pytest.raises(WorkersMissing, match=r"'0'.*rewind=True") as raised:
        fit(*restarted, SHARDS[1], 1)
    assert raised.value.facts["missing"] == ["0"]
    session.patch(workers={"timeout_seconds": 60})
    caplog.clear()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(fit, *restarted, SHARDS[1], 2)
        wait_until(lambda: "waits up to" in caplog.text, "it waits")
        fit(*survivor, SHARDS[0], 2)
        waiting.result()
    assert session.info()["updates"] == 5
    assert_same(restarted[0], survivor[0])


@pytest.mark.parametrize(
    "workers", [ASYNC, {"mode": "sync", "count": 2, "quorum": 1, "grace_seconds": 0}]
)
def test_a_rerun_worker_does_not_undo_what_another_has_finished(client, caplog, workers):
    finished, crashed = team(client, 2, workers | {"timeout_seconds": 0.1})
    train(*crashed, [0])
    checkpoint = saved(crashed)
    train(*finished, range(4))
    finished[1].close()
    updates = (session := client.session(finished[1].id)).info()["updates"]
    rerun = load(join(client, session.id, 1, workers | {"timeout_seconds": 0.1}), checkpoint)
    train(*rerun, [1])
    assert session.info()["updates"] == updates
    assert_same(rerun[0], finished[0])
    assert "is not set back" in caplog.text


def test_a_team_that_is_set_back_says_so(client, caplog):
    fit_all(members := team(client, 2), 2)
    id = members[0][1].id
    for _, optimizer in members:
        optimizer.close()
    fit_all([join(client, id, worker, 2, resume=False) for worker in range(2)], 1)
    assert "set back from 2 steps to 0" in caplog.text


def test_a_team_that_restarts_too_far_apart_is_told_so(client):
    fit_all(members := team(client, 2), 1)
    checkpoint, id = saved(members[0]), members[0][1].id
    fit_all(members, 1)
    early = load(join(client, id, 0, 2), checkpoint)
    late = load(join(client, id, 1, 2), checkpoint)
    with pytest.raises(Conflict, match="'0' did so earlier"):
        fit(*late, SHARDS[1], 1)
    assert early[1].session().info()["updates"] == 2


def test_a_worker_that_has_joined_but_not_stepped_can_still_go_back_with_the_rest(client):
    fit_all(members := team(client, 2), 1)
    checkpoint, id = saved(members[0]), members[0][1].id
    fit_all(members, 2)
    restarted = [join(client, id, worker, 2, resume=False) for worker in range(2)]
    fit_all([load(member, checkpoint) for member in restarted], 1)
    assert client.session(id).info()["updates"] == 2


@pytest.mark.parametrize("resume", [None, True])
def test_a_team_that_restarts_without_a_checkpoint_sets_its_own_rate(client, caplog, resume):
    fit_all(members := team(client, 2), 1)
    members = [join(client, members[0][1].id, worker, 2, resume=resume) for worker in range(2)]
    for _, optimizer in members:
        optimizer.param_groups[0]["lr"] *= 2
    fit_all(members, 2)
    assert rates(members[0][1]) == [1, 2, 2]
    warnings = ["resume=False" in text and "resume=True" in text for text in caplog.messages]
    assert warnings == ([] if resume else [True, True])


@pytest.mark.parametrize(
    "workers", [ASYNC, {"mode": "ssp", "count": 2, "max_lead": 9}], ids=["async", "ssp"]
)
def test_a_restarted_workers_rate_counts_only_once_it_has_caught_up(client, caplog, workers):
    survivor, _ = team(client, 2, workers)
    survivor[1].param_groups[0]["lr"] *= 2
    train(*survivor, [0])
    restarted = join(client, survivor[1].id, 1, workers)
    restarted[1].param_groups[0]["lr"] *= 4
    train(*restarted, [1, 2])
    assert restarted[1].catch_up() == 3
    train(*restarted, [3])
    assert rates(survivor[1]) == [2, 2, 2, 4]
    assert caplog.text.count("are ignored") == 1


def test_the_rate_stays_once_all_have_restarted_in_turn(client):
    members = team(client, 2)
    for _, optimizer in members:
        optimizer.param_groups[0]["lr"] *= 2
    fit_all(members, 1)
    for worker in range(2):
        members[worker] = join(client, members[0][1].id, worker, 2)
        fit_all(members, 1)
    assert rates(members[0][1]) == [2, 2, 2]


@pytest.mark.parametrize("names", [(0, 1, 2), (3, 4, 5)])
def test_a_team_that_is_killed_within_a_round_resumes_the_same_run(client, service, names):
    together(members := team(client), fit)
    id = members[0][1].id
    for _, optimizer in members:
        deafen(optimizer)
    session = client.session(id)
    session.patch(workers={"timeout_seconds": 0.01})
    model = members[0][0]
    model.zero_grad()
    model(SHARDS[0]).square().mean().backward()
    grads = dict(
        zip(session.layout.names, (p.grad.numpy() for p in model.parameters()), strict=True)
    )
    with Client(service.url, patience=0) as dying, pytest.raises(WorkersMissing):
        dying.session(id, worker=0).step(grads, weight=len(SHARDS[0]))
    session.patch(workers={"timeout_seconds": 60})

    def go_on(model, optimizer, inputs):
        if inputs is SHARDS[0] and not names[0]:
            wait_until(lambda: client.session(id).info()["updates"] > 3, "the round closes")
        fit(model, optimizer, inputs, 5 - optimizer.catch_up())

    together(members := [join(client, id, name, resume=True) for name in names], go_on)
    expected, local = alone()
    fit(expected, local, INPUTS, 5)
    assert_all_match(members, expected)
    assert [point["step"] for point in session.history()] == [1, 2, 3, 4, 5]


def test_a_checkpoints_weights_outlast_those_of_a_run_that_never_began(client):
    expected, local = alone()
    fit(expected, local, INPUTS)
    weights, state = saved((expected, local))
    _, aborted = join(client, secrets.token_hex(8), 9, 1)
    (model := perceptron()).load_state_dict(weights)
    run = {"id": aborted.id, "workers": 1, "worker": 0}
    optimizer = RemoteOptimizer(model.parameters(), "adamw", client=client, **run, **ADAMW)
    optimizer.load_state_dict(state)
    fit(model, optimizer, INPUTS)
    fit(expected, local, INPUTS)
    assert_close(model, expected)


@pytest.mark.parametrize("end", [RemoteOptimizer.close, deafen, None])
def test_starting_over_takes_the_first_workers_weights_only_while_it_lives(client, end):
    first, its_optimizer = join(client, secrets.token_hex(8), 0, ASYNC, resume=False)
    if end:
        end(its_optimizer)
    model, optimizer = join(client, its_optimizer.id, 1, ASYNC, resume=False)
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, [0])
    assert_same(model, perceptron(seed=1) if end else first)


def test_a_late_worker_that_rewinds_its_state_first_costs_no_gradient(client):
    def rewind(model, optimizer, inputs):
        if inputs is SHARDS[2]:
            wait_until(lambda: roster()["waiting_for"] == ["2"], "the others wait")
        optimizer.load_state_dict(state, rewind=True)
        if inputs is SHARDS[2]:
            wait_until(lambda: roster()["waiting_for"] == ["2"], "they wait again")
        model.load_state_dict(weights)
        fit(model, optimizer, inputs)

    def roster():
        return client.session(members[0][1].id).info()["roster"]

    together(members := team(client), fit)
    weights, state = saved(members[0])
    together(members, fit)
    together(members, rewind)
    expected, local = alone()
    fit(expected, local, INPUTS, 6)
    assert_all_match(members, expected)


def test_one_workers_edit_of_the_state_outlasts_the_others_new_weights(client):
    def change(model, optimizer, inputs):
        model[2].bias.data.mul_(0.5)
        if inputs is SHARDS[2]:
            session = client.session(optimizer.id)
            wait_until(lambda: session.info()["roster"]["waiting_for"] == ["2"], "the others wait")
            optimizer.state.clear()
        fit(model, optimizer, inputs, 1)

    together(members := team(client), fit)
    together(members, change)
    model, optimizer = members[0]
    assert optimizer.state[model[0].bias]["step"] == 1


@pytest.mark.parametrize("workers", [ASYNC, {"mode": "ssp", "count": 2, "max_lead": 9}])
def test_a_slow_upload_of_the_checkpoint_undoes_none_of_the_new_updates(
    client, watched, proxy, workers
):
    def overtaken(exchange):
        train(*quick, range(3))
        relay(exchange)

    members = team(client, 2, workers)
    for member in members:
        train(*member, [0])
    id, checkpoint = members[0][1].id, saved(members[1])
    train(*members[0], range(4))
    quick, slow = join(client, id, 0, workers), join(watched, id, 1, workers)
    for member in (quick, slow):
        load(member, checkpoint)
    proxy.once(overtaken, "/checkpoint?replace")
    train(*slow, [0])
    assert client.session(id).settings["updates"] == 5
    assert_same(slow[0], quick[0])
    train(*slow, [1])
    assert slow[1].last.applied
