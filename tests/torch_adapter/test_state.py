"""`state_dict`, `load_state_dict` and copies."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim

from gradwire import Client, Invalid
from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.twins import ADAMW, Twins, assert_same, perceptron, saved, train

RULES = [
    (optim.Adadelta, {"rho": 0.5}),
    (optim.Adafactor, {}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    (optim.Adam, {"amsgrad": True, "betas": (0.5, 0.6)}),
    (optim.Adamax, {}),
    (optim.AdamW, {}),
    (optim.ASGD, {"t0": 1, "lambd": 0.1}),
    (optim.Muon, {}),
    (optim.NAdam, {"momentum_decay": 0.5}),
    (optim.RAdam, {"betas": (0.5, 0.9)}),
    (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    (optim.Rprop, {}),
    (optim.SGD, {"momentum": 0.5, "dampening": 0.3}),
    (optim.SGD, {}),
]


def matrices(model):
    return [model[0].weight, model[2].weight]


@pytest.mark.parametrize(("kind", "options"), RULES)
def test_state_moves_both_ways(client, kind, options):
    tolerances = {"rtol": 1e-3, "atol": 1e-3 if kind is optim.Muon else 1e-6}
    twins = Twins(client, kind=kind, params=matrices, lr=0.05, **options)
    twins.step(4)
    local, remote = saved(twins.local), saved(twins.remote)
    assert remote.keys() == local.keys()
    torch.testing.assert_close(remote["state"], local["state"], check_dtype=False, **tolerances)

    swapped = Twins(client, copy.deepcopy(twins.model), kind, matrices, lr=1)
    swapped.local.load_state_dict(remote)
    swapped.remote.load_state_dict(local)
    swapped.steps = twins.steps
    swapped.step(3)
    twins.step(3)
    swapped.check(**tolerances)
    torch.testing.assert_close(matrices(swapped.model), matrices(twins.local_model), **tolerances)


@pytest.mark.parametrize("fate", ["moved on", "deleted"])
@pytest.mark.parametrize("with_weights", [True, False])
def test_an_older_state_resumes_with_the_models_weights(client, fate, with_weights):
    def load(model, optimizer):
        weights, state = checkpoints.pop(0)
        optimizer.load_state_dict(state)
        if with_weights:
            model.load_state_dict(weights)

    twins = Twins(client)
    twins.step(2)
    checkpoints = twins.both(lambda model, optimizer: (saved(model), saved(optimizer)))
    twins.step(3)
    if fate == "deleted":
        twins.remote.session().delete()
    twins.both(load)
    twins.step(2)
    twins.check()


def test_an_empty_state_starts_the_moments_again(client):
    twins = Twins(client)
    empty = saved(twins.remote)
    assert empty["state"] == {}
    twins.step(2)
    twins.both(lambda _, optimizer: optimizer.load_state_dict(empty))
    twins.step(2)
    twins.check()


@pytest.mark.parametrize("steps", [0, 2])
def test_loading_its_own_state_leaves_the_session_alone(watched, proxy, steps):
    twins = Twins(watched)
    twins.step(steps)
    proxy.requests.clear()
    twins.remote.load_state_dict(saved(twins.remote))
    assert proxy.count("GET") == len(proxy.requests)
    twins.step(2)
    twins.check()


def test_a_state_may_rename_the_parameters(client):
    twins = Twins(client, params=nn.Module.named_parameters)
    twins.step(2)
    twins.remote = RemoteOptimizer(twins.model.parameters(), "adamw", client=client)
    twins.remote.load_state_dict(saved(twins.local))
    twins.step(2)
    twins.check()
    assert twins.remote.session().layout.names == ["0", "1", "2", "3"]


def test_an_edit_to_its_own_state_is_not_taken_for_a_reload(client):
    def edit(_, optimizer):
        state = optimizer.state_dict()
        state["state"][1]["exp_avg"].zero_()
        optimizer.load_state_dict(state)

    twins = Twins(client)
    twins.step(2)
    twins.both(edit)
    twins.step(2)
    twins.check()


def test_a_parameter_that_is_frozen_now_keeps_its_loaded_state(client):
    twins = Twins(client)
    twins.step(2)
    twins.model[0].requires_grad_(False).zero_grad()
    twins.remote = RemoteOptimizer(twins.model.parameters(), "adamw", client=client)
    twins.remote.load_state_dict(saved(twins.local))
    twins.model.requires_grad_(True)
    twins.step(2)
    twins.check()


@pytest.mark.parametrize(
    "settings",
    [
        {"schedule": {"name": "cosine", "total_steps": 8}},
        {"accumulate": 2},
        {"ema": 0.5},
        {"optimizer": "schedule_free_adamw"},
    ],
)
@pytest.mark.parametrize("order", [list, reversed])
def test_state_that_torch_has_no_place_for_resumes_too(client, settings, order):
    model, resumed = perceptron(), perceptron(seed=1)
    first, second = (
        RemoteOptimizer(m.parameters(), client=client, lr=0.1, **settings) for m in (model, resumed)
    )
    train(model, first, range(3))
    for target, source in order([(resumed, model), (second, first)]):
        target.load_state_dict(saved(source))
    train(model, first, range(3, 6))
    train(resumed, second, range(3, 6))
    assert_same(resumed, model)
    torch.testing.assert_close(second.session().params("eval"), first.session().params("eval"))


@pytest.mark.parametrize(
    ("model", "kind", "message"),
    [(perceptron(hidden=6), optim.AdamW, "shape"), (perceptron(), optim.RMSprop, "square_avg")],
)
def test_a_state_that_does_not_fit_changes_nothing(client, model, kind, message):
    other = kind(model.parameters(), lr=0.7)
    train(model, other, [0])
    twins = Twins(client)
    twins.step(2)
    with pytest.raises(Invalid, match=message):
        twins.remote.load_state_dict(other.state_dict())
    twins.step(2)
    twins.check()


def test_loading_a_state_keeps_patched_settings(client):
    twins = Twins(client)
    state = saved(twins.remote)
    twins.remote.session().patch(clip={"norm": 0.01})
    twins.step()
    twins.remote.load_state_dict(state)
    assert twins.remote.session().settings["clip"]["norm"] == 0.01


def test_hooks_see_the_whole_state(client):
    seen = []
    twins = Twins(client)
    twins.remote.register_step_post_hook(lambda *_: seen.append("step"))
    twins.remote.register_state_dict_post_hook(lambda _, state: seen.append(len(state["state"])))
    twins.remote.register_load_state_dict_pre_hook(
        lambda _, state: seen.append(len(state["state"]))
    )
    twins.step()
    twins.remote.load_state_dict(twins.remote.state_dict())
    assert seen == ["step", 4, 4]


def test_a_state_taken_in_inference_mode_leaves_training_possible(client):
    twins = Twins(client)
    twins.step()
    twins.both(lambda model, _: model.share_memory())
    with torch.inference_mode():
        twins.remote.state_dict()
    twins.step()
    twins.check()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_a_session_of_its_own(client, duplicate):
    twins = Twins(client, params=nn.Module.named_parameters)
    twins.step(2)
    model, optimizer = duplicate((twins.model, twins.remote))
    train(model, optimizer, [2, 3])
    twins.step(2)
    twins.check()
    assert_same(model, twins.model)
    assert optimizer.id != twins.remote.id


def test_a_pickle_holds_no_token(service):
    client = Client(service.url, "a-secret")
    optimizer = RemoteOptimizer(perceptron().parameters(), client=client, **ADAMW)
    assert b"a-secret" not in pickle.dumps(optimizer)


def test_an_average_that_the_state_lacks_starts_from_a_model_loaded_second(client):
    twins, model = Twins(client), perceptron(seed=1)
    twins.step(2)
    optimizer = RemoteOptimizer(model.parameters(), "adamw", client=client, ema=0.999999, **ADAMW)
    optimizer.load_state_dict(saved(twins.local))
    model.load_state_dict(weights := saved(twins.local_model))
    train(model, optimizer, [2])
    averaged = [torch.from_numpy(a) for a in optimizer.session().params("eval").values()]
    torch.testing.assert_close(averaged, list(weights.values()), rtol=0, atol=1e-6)
