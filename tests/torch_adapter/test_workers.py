"""Data-parallel training, with a thread standing for each process."""

import copy
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.optim.lr_scheduler import StepLR

from gradwire import Invalid
from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.twins import ADAMW, assert_close, assert_same, perceptron, train

INPUTS = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SHARDS = INPUTS.split([1, 2, 3])


def join(client, id, worker, workers=3):
    """Each starts from other weights, so all but the first must take the session's."""
    model = perceptron(seed=worker)
    return model, RemoteOptimizer(
        model.parameters(), "adamw", client=client, id=id, workers=workers, worker=worker, **ADAMW
    )


def team(client, size=3, workers=None):
    id = secrets.token_hex(8)
    return [join(client, id, worker, workers or size) for worker in range(size)]


def together(members, work):
    with ThreadPoolExecutor(len(members)) as pool:
        jobs = [
            pool.submit(work, *each)
            for each in zip(*zip(*members, strict=True), SHARDS, strict=True)
        ]
        return [job.result() for job in jobs]


def fit(model, optimizer, inputs, steps=3, after_step=lambda model: None):
    fields = {"weight": len(inputs)} if isinstance(optimizer, RemoteOptimizer) else {}
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step(**fields)
        after_step(model)


def alone():
    model = perceptron()
    return model, torch.optim.AdamW(model.parameters(), **ADAMW)


def assert_all_match(members, expected):
    for model, _ in members:
        assert_same(model, members[0][0])
        assert_close(model, expected)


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
