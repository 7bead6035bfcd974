"""Data-parallel training."""

import copy
import secrets

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, StepLR

from gradwire import Conflict, Invalid
from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.teams import (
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


def test_workers_match_one_process_on_the_whole_batch(client):
    def scheduled(model, optimizer, inputs):
        scheduler = StepLR(optimizer, 1, 0.5)
        fit(model, optimizer, inputs, after_step=lambda _: scheduler.step())

    members, (model, optimizer) = team(client), alone()
    together(members, scheduled)
    scheduled(model, optimizer, INPUTS)
    assert_all_match(members, model)


def test_a_change_that_all_make_costs_no_gradient(client):
    def clamped(model, optimizer, inputs):
        fit(model, optimizer, inputs, 5, lambda m: m[0].weight.data.clamp_(-0.1, 0.1))

    members, (model, optimizer) = team(client), alone()
    together(members, clamped)
    clamped(model, optimizer, INPUTS)
    assert_all_match(members, model)


def test_a_new_session_starts_from_the_state_that_all_load(client):
    def resume(model, optimizer, inputs):
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        fit(model, optimizer, inputs)

    model, optimizer = alone()
    fit(model, optimizer, INPUTS)
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    together(members := team(client), resume)
    fit(model, optimizer, INPUTS)
    assert_all_match(members, model)


@pytest.mark.parametrize("model_first", [True, False])
def test_a_restarted_worker_does_not_rewind_the_others(client, caplog, model_first):
    members = team(client)
    together(members, fit)
    weights, state = copy.deepcopy((members[2][0].state_dict(), members[2][1].state_dict()))
    together(members, fit)
    model, optimizer = members[2] = join(client, members[0][1].id, 2)
    loads = [(model, weights), (optimizer, state)]
    for target, loaded in loads if model_first else reversed(loads):
        target.load_state_dict(loaded)
        optimizer.load_state_dict(optimizer.state_dict())  # As Accelerate does in between.
    if not model_first:
        fit(model, optimizer, SHARDS[2], steps=1)
        assert optimizer.last is None
    assert "rewind=True" in caplog.text
    together(members, fit)
    expected, local = alone()
    fit(expected, local, INPUTS, 9)
    assert_all_match(members, expected)


def test_all_go_back_on_request(client):
    def rewind(model, optimizer, inputs):
        model.load_state_dict(weights)
        optimizer.load_state_dict(state, rewind=True)
        fit(model, optimizer, inputs)

    members = team(client)
    together(members, fit)
    weights, state = copy.deepcopy((members[0][0].state_dict(), members[0][1].state_dict()))
    together(members, fit)
    together(members, rewind)
    expected, local = alone()
    fit(expected, local, INPUTS, 6)
    assert_all_match(members, expected)


def test_an_async_workers_change_does_not_undo_the_others_steps(client):
    (slow_model, slow), (model, optimizer) = team(client, 2, {"mode": "async"})
    train(model, optimizer, range(3))
    slow_model[2].bias.data.fill_(9)
    slow.param_groups[0]["lr"] = 0.0
    train(slow_model, slow, [0])
    model[2].bias.data.fill_(9)
    assert_same(slow_model, model)


def test_a_worker_that_closes_is_not_waited_for(client):
    (model, optimizer), (_, finished) = team(client, 2)
    finished.close()
    train(model, optimizer, [0])
    assert optimizer.last.applied


def test_parameters_can_be_unfrozen_but_not_added(client, monkeypatch):
    monkeypatch.setenv("RANK", "7")
    model, (expected, local) = perceptron(), alone()
    model[0].requires_grad_(False)
    optimizer = RemoteOptimizer(
        model.parameters(), "adamw", client=client, id="unfreezes", workers=1, **ADAMW
    )
    with pytest.raises(Invalid, match="all of them at the start"):
        optimizer.add_param_group({"params": torch.zeros(1)})
    train(model.requires_grad_(True), optimizer, [0])
    train(expected, local, [0])
    assert_close(model, expected)
    assert [each["name"] for each in optimizer.session().info()["roster"]["members"]] == ["7"]


def test_a_restarted_worker_that_loads_only_its_model_sets_nobody_back(client, caplog):
    id = secrets.token_hex(8)
    model, optimizer = join(client, id, 0, {"mode": "async"})
    train(model, optimizer, range(3))
    restarted, its_optimizer = join(client, id, 1, {"mode": "async"})
    restarted.load_state_dict(perceptron().state_dict())
    train(restarted, its_optimizer, [3])
    assert_same(restarted, model)
    assert "takes theirs" in caplog.text


@pytest.mark.parametrize("schedule", [None, {"name": "exponential", "steps": 1, "factor": 0.9}])
def test_a_restarted_workers_scheduler_leaves_the_rate_alone(client, schedule):
    def scheduled(model, optimizer, inputs):
        if optimizer not in schedulers:
            schedulers[optimizer] = LambdaLR(optimizer, lambda step: (step + 1) / 8)
        fit(model, optimizer, inputs, after_step=lambda _: schedulers[optimizer].step())

    members, schedulers = team(client, schedule=schedule), {}
    together(members, scheduled)
    members[0] = join(client, members[0][1].id, 0, schedule=schedule)
    together(members, scheduled)
    rates = [point["lr"] for point in members[0][1].session().history()]
    factor = schedule["factor"] if schedule else 1
    assert rates == pytest.approx([ADAMW["lr"] * (k + 1) / 8 * factor**k for k in range(6)])


@pytest.mark.parametrize(
    "order", ["model, make, state", "make, model, state", "make, state, model"]
)
@pytest.mark.parametrize("saved_after", [3, 6])
def test_a_team_that_restarts_whole_goes_back_to_its_checkpoint(client, order, saved_after):
    def restart(worker):
        model = perceptron(seed=7 + worker)
        if order.startswith("model"):
            model.load_state_dict(weights)
        run = {"id": id, "workers": 3, "worker": worker}
        return model, RemoteOptimizer(model.parameters(), "adamw", client=client, **run, **ADAMW)

    def resume(model, optimizer, inputs):
        if order == "make, model, state":
            model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        if order.endswith("model"):
            model.load_state_dict(weights)
        fit(model, optimizer, inputs)

    members = team(client)
    for done in (3, 6):
        together(members, fit)
        if done == saved_after:
            weights, state = copy.deepcopy([each.state_dict() for each in members[0]])
    id = members[0][1].id
    together(members := list(map(restart, range(3))), resume)
    expected, local = alone()
    fit(expected, local, INPUTS, saved_after + 3)
    assert_all_match(members, expected)
    steps = [point["step"] for point in client.session(id).history()]
    assert steps == list(range(1, saved_after + 4))


def test_a_team_that_starts_over_from_unlike_weights_stays_in_step(client):
    together(members := team(client), fit)
    id = members[0][1].id
    for _, optimizer in members:
        optimizer.close()
    together(members := [join(client, id, worker, resume=False) for worker in range(3)], fit)
    assert client.session(id).info()["updates"] == 3
    assert_all_match(members, members[0][0])


def test_an_edit_of_the_state_that_all_make_counts_once(client):
    def halving(model, optimizer, inputs):
        def halve(model):
            optimizer.state[model[0].weight]["exp_avg"].mul_(0.5)
            model[2].bias.data.mul_(0.5)

        fit(model, optimizer, inputs, 4, halve)

    members, (model, optimizer) = team(client), alone()
    together(members, halving)
    halving(model, optimizer, INPUTS)
    assert_all_match(members, model)


def test_an_edit_of_the_state_that_could_undo_others_steps_is_refused_once(client):
    (model, optimizer), _ = team(client, 2, {"mode": "async"})
    train(model, optimizer, [0])
    optimizer.state.clear()
    with pytest.raises(Conflict, match="rewind=True"):
        train(model, optimizer, [1])
    train(model, optimizer, [1])
    assert optimizer.state[model[0].bias]["step"] == 2


def test_a_single_caller_cannot_start_a_teams_run_over(client):
    (_, optimizer), _ = team(client, 2)
    with pytest.raises(Conflict, match="workers"):
        RemoteOptimizer(
            perceptron().parameters(),
            "adamw",
            client=client,
            id=optimizer.id,
            resume=False,
            **ADAMW,
        )
