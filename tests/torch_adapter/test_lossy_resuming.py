"""With a lossy wire, a resumed run has the bits of an undisturbed one."""

import copy
import secrets

import pytest
import torch

from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.teams import fit, join, team, together
from tests.torch_adapter.teams import quick_roll_calls as quick_roll_calls
from tests.torch_adapter.twins import ADAMW, assert_same, perceptron, saved, train

LOSSY = {"wire": "int8", "clip": {"norm": 0.01}}


def start(client, dtype=torch.float32, seed=0, **more):
    model = perceptron(dtype, seed)
    return model, RemoteOptimizer(model.parameters(), "adamw", client=client, **ADAMW, **more)


def undisturbed(client, dtype=torch.float32):
    model, optimizer = start(client, dtype, **LOSSY)
    train(model, optimizer, range(8))
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_first", [False, True])
@pytest.mark.parametrize("where", ["anew", "by the same id", "in place"])
def test_a_state_dict_restores_the_rounding_errors(client, where, model_first, dtype):
    id = None if where == "anew" else secrets.token_hex(8)
    model, optimizer = start(client, dtype, id=id, **LOSSY)
    train(model, optimizer, range(3))
    weights, state = saved(model), saved(optimizer)
    train(model, optimizer, [20, 21])
    if where != "in place":
        model, optimizer = start(client, dtype, seed=1, id=id, **LOSSY)
    if model_first:
        model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    optimizer.session()  # This uploads the state early, with whatever weights the model has.
    model.load_state_dict(weights)
    train(model, optimizer, range(3, 8))
    assert_same(model, undisturbed(client, dtype))


def test_a_copy_and_an_edit_of_the_state_keep_them(client):
    model, optimizer = start(client, **LOSSY)
    train(model, optimizer, range(3))
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    train(twin, twins_optimizer, range(3, 8))
    assert_same(twin, undisturbed(client))

    optimizer.state[model[2].bias]["exp_avg"].mul_(0.5)
    train(model, optimizer, range(3, 8))
    assert torch.equal(model[0].weight, twin[0].weight)
    assert not torch.equal(model[2].bias, twin[2].bias)


@pytest.mark.parametrize("loads_state", [False, True])
def test_other_weights_drop_them(client, loads_state):
    """SGD has no state, so only a rounding error could tell the two runs apart."""

    def sgd(model):
        return RemoteOptimizer(model.parameters(), "sgd", client=client, lr=0.1, wire="int8")

    optimizer = sgd(model := perceptron())
    train(model, optimizer, range(3))
    if loads_state:
        state, optimizer = saved(optimizer), sgd(model)
        optimizer.load_state_dict(state)
    model.load_state_dict((other := perceptron(seed=1)).state_dict())
    train(model, optimizer, range(3, 6))
    train(other, sgd(other), range(3, 6))
    assert_same(model, other)


def test_another_layout_drops_them(client):
    model = perceptron()
    optimizer = RemoteOptimizer(model[0].parameters(), "sgd", client=client, lr=0.1, wire="int8")
    train(model, optimizer, range(3))
    other = copy.deepcopy(model)
    optimizer.add_param_group({"params": model[2].parameters()})
    train(model, optimizer, range(3, 6))
    fresh = RemoteOptimizer(other.parameters(), "sgd", client=client, lr=0.1, wire="int8")
    train(other, fresh, range(3, 6))
    assert_same(model, other)


def steps(count):
    return lambda *member: fit(*member, steps=count)


@pytest.fixture(scope="module")
def undisturbed_team(client):
    together(members := team(client, wire="int8"), steps(6))
    return members[0][0]


@pytest.mark.parametrize("restarted", [[1], [0, 1, 2]], ids=["one", "all"])
def test_restarted_workers_each_get_their_own_back(client, undisturbed_team, restarted):
    together(members := team(client, wire="int8"), steps(3))
    files, id = [[*map(saved, member)] for member in members], members[0][1].id
    if len(restarted) == len(members):
        together(members, steps(2))
    for worker in restarted:
        members[worker][1]._remote.adapter.team.close()  # As if its process had died.
    for worker in restarted:
        members[worker] = join(client, id, worker, wire="int8")
    for worker in restarted:
        for part, file in zip(members[worker], files[worker], strict=True):
            part.load_state_dict(file)
    together(members, steps(3))
    for model, _ in members:
        assert_same(model, undisturbed_team)


def test_workers_that_edit_the_state_keep_theirs_whoever_uploads(client):
    def run(first):
        together(members := team(client, wire="int8"), steps(2))
        for model, optimizer in members:
            optimizer.state[model[2].bias]["exp_avg"].mul_(0.5)
        model, optimizer = members[first]
        with torch.no_grad():
            optimizer._remote._get_ready()
        together(members, steps(3))
        return model

    assert_same(run(first=0), run(first=2))
