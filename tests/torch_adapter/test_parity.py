"""What torch's classes take or refuse, beyond the inputs of torch's own tests."""

import copy
from collections import UserList
from math import inf

import numpy as np
import pytest
import torch

from gradwire import Invalid
from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.sides import (
    SHARED,
    Sides,
    params_of,
    remembering_client,
    some_rows,
    tensors,
)

NEVER_FALLS = {"name": "exponential", "steps": 1, "factor": 1}  # Each change is then a patch.


@pytest.fixture(scope="module")
def client(service):
    with remembering_client(service) as client:
        yield client


def double(value):
    return torch.tensor(value, dtype=torch.float64)


ODD_OPTIONS = [
    ("SGD", {"lr": 0, "momentum": 0.5}),
    ("SGD", {"lr": 1, "momentum": True, "weight_decay": 1, "maximize": 1}),
    ("SGD", {"momentum": 1.5, "dampening": -0.5}),
    ("SGD", {"momentum": 0.5, "dampening": 2, "nesterov": None}),
    ("SGD", {"lr": np.float64(0.1), "momentum": np.float32(0.5), "nesterov": np.True_}),
    ("SGD", {"lr": double([0.1]), "weight_decay": double(0.1), "momentum": False}),
    ("Adam", {"eps": 0, "betas": [0.0, 0.0], "weight_decay": np.int64(1)}),
    ("Adam", {"lr": double(0.1), "betas": (double(0.5), double([0.75]))}),
    ("AdamW", {"betas": np.array([0.5, 0.75]), "amsgrad": 1}),
    ("NAdam", {"betas": UserList([0, 0.5])}),  # As Hydra's lists are.
    ("NAdam", {"momentum_decay": 150}),
    ("NAdam", {"momentum_decay": inf}),
    ("RAdam", {"betas": (0, 0.9), "eps": 0}),
    ("Adamax", {"betas": (0, 0), "eps": 0}),
    ("Adagrad", {"eps": 0, "lr_decay": 3, "initial_accumulator_value": 2}),
    ("Adadelta", {"rho": 0}),
    ("Adadelta", {"rho": 1}),
    ("RMSprop", {"momentum": 1.5, "alpha": 0, "eps": 0}),
    ("RMSprop", {"alpha": 1, "eps": 1}),
    ("ASGD", {"lambd": -0.5, "alpha": 2, "t0": -3}),
    ("ASGD", {"lambd": 0.5, "alpha": -0.5, "t0": inf}),
    ("ASGD", {"lambd": 0.01, "alpha": 150, "t0": 0.5}),
    ("Rprop", {"lr": 0, "etas": [0.1, 3]}),
    ("Rprop", {"step_sizes": (-1, inf)}),
    ("Rprop", {"step_sizes": [0.5, 0.2]}),
    ("Adafactor", {"beta2_decay": -200, "d": inf, "eps": [0, 0]}),
    ("Adafactor", {"beta2_decay": 0, "lr": 2}),
    ("Muon", {"momentum": 1.5, "nesterov": None, "adjust_lr_fn": "original"}),
    ("Muon", {"momentum": 0, "eps": -1, "ns_steps": -1, "ns_coefficients": [3, -4, 2]}),
]


@pytest.mark.parametrize(("name", "options"), ODD_OPTIONS, ids=str)
def test_odd_options_that_torch_takes(client, name, options):
    with Sides(client, name, {"lr": 0.1} | options) as sides:
        sides.step(7)
        sides.check()


@pytest.mark.parametrize(
    ("name", "options", "groups"),
    [
        ("Muon", {"adjust_lr_fn": "match_rms_adamw"}, [{}, {"adjust_lr_fn": None}, {}]),
        ("Muon", {}, [{}, {"adjust_lr_fn": "match_rms_adamw"}, {"nesterov": None}]),
        ("Adafactor", {"eps": (2.0, 1e-3)}, [{}, {"eps": (None, 3.0)}]),
        ("Adagrad", {"initial_accumulator_value": 1}, [{"initial_accumulator_value": 5}, {}]),
        ("SGD", {"momentum": 0.5, "nesterov": True}, [{"momentum": 0}, {"dampening": 0.5}, {}]),
        ("Adam", {"maximize": True}, [{}, {"maximize": None, "betas": (0, 0.5)}]),
        ("AdamW", {"weight_decay": 0.3}, [{"decoupled_weight_decay": False}, {}]),
    ],
    ids=str,
)
def test_groups_that_torch_takes_cost_no_request(watched, proxy, name, options, groups):
    with Sides(watched, name, {"lr": 0.1} | options, groups) as sides:
        proxy.requests.clear()
        sides.step(3)
        assert proxy.count("/step") == len(proxy.requests) == 3
        sides.check()
        sides.swap_states()
        sides.step(2)
        sides.check()


@pytest.mark.parametrize("schedule", [None, NEVER_FALLS], ids=["by step", "by patch"])
@pytest.mark.parametrize(
    ("name", "options", "change"),
    [
        ("SGD", {"momentum": 0.5, "dampening": 0.3}, {"momentum": 0}),
        ("SGD", {"momentum": 0, "dampening": 0.3}, {"momentum": 0.5}),
        ("SGD", {"momentum": 0.5, "nesterov": True}, {"momentum": 0, "maximize": True}),
        ("SGD", {"momentum": 0.5}, {"nesterov": True}),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.5)}, {"amsgrad": False, "weight_decay": 0.1}),
        ("RMSprop", {"centered": True, "momentum": 0.5}, {"centered": False, "momentum": 0}),
        ("Muon", {"adjust_lr_fn": "match_rms_adamw"}, {"adjust_lr_fn": None, "nesterov": False}),
        ("Muon", {}, {"adjust_lr_fn": "match_rms_adamw", "momentum": 0}),
        ("Adafactor", {"eps": (2.0, 1e-3)}, {"eps": (None, 1e-3)}),
        ("Rprop", {}, {"step_sizes": (0.2, inf), "maximize": True}),
    ],
    ids=str,
)
def test_options_switched_by_hand_and_back(client, schedule, name, options, change):
    with Sides(client, name, {"lr": 0.1} | options, [{}, {}], schedule=schedule) as sides:
        original = {key: sides.local.defaults[key] for key in change}
        sides.step(2)
        for switched in (change, original, change):
            for place in (0, 1):
                sides.set(place, **switched)
                sides.step()
        sides.check()


@pytest.mark.parametrize(
    ("name", "option", "on"), [("SGD", "momentum", 0.5), ("Adam", "amsgrad", True)]
)
def test_a_slot_outlasts_a_load_while_its_option_is_off(client, name, option, on):
    with Sides(client, name, {"lr": 0.1, option: on}) as sides:
        sides.step(2)
        sides.set(0, **{option: 0})
        sides.step()
        sides.swap_states()
        sides.step()
        sides.set(0, **{option: on})
        sides.step()
        sides.check()


def test_momentum_may_warm_up_from_zero(client):
    with Sides(client, "SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}) as sides:
        for momentum in (0, 0, 0.3, 0.6):
            sides.set(0, momentum=momentum)
            sides.step()
            sides.check()


@pytest.mark.parametrize(
    ("name", "option", "slot"),
    [("Adam", "amsgrad", "max_exp_avg_sq"), ("RMSprop", "centered", "grad_avg")],
)
def test_a_slot_that_torch_cannot_add_later_starts_at_zero(client, name, option, slot):
    with Sides(client, name, {"lr": 0.1}) as sides:
        sides.step(2)
        sides.set(0, **{option: True})
        with pytest.raises(KeyError, match=slot):
            sides.local.step()
        for param, slots in sides.local.state.items():
            slots[slot] = torch.zeros_like(param)
        sides.step(2)
        sides.check()


@pytest.mark.parametrize(
    ("saver", "loader"),
    [("Adam", "AdamW"), ("AdamW", "Adam"), ("AdamW", "RAdam"), ("RAdam", "AdamW")],
)
def test_a_state_crosses_between_classes(client, saver, loader):
    with Sides(client, saver, {"lr": 0.1, "weight_decay": 0.3}, [{}, {}]) as first:
        first.step(3)
        states = [optimizer.state_dict() for optimizer in first]
    with Sides(client, loader, {}, [{}, {}]) as sides:
        for optimizer, state in zip(sides, reversed(states), strict=True):
            optimizer.load_state_dict(state)
        sides.step(4)
        sides.check()
        assert all(group["decoupled_weight_decay"] for group in sides.remote.param_groups)


@pytest.mark.parametrize(
    ("saver", "options", "loader"),
    [
        ("Adam", {}, "NAdam"),
        ("Adam", {}, "Adamax"),
        ("RMSprop", {}, "Adadelta"),
        ("SGD", {"momentum": 0.5}, "RMSprop"),
    ],
)
def test_a_state_that_torch_cannot_use_is_refused_at_the_load(client, saver, options, loader):
    with Sides(client, saver, options) as first, Sides(client, loader, {}) as sides:
        first.step()
        with pytest.raises(Invalid, match="This state"):
            sides.remote.load_state_dict(first.local.state_dict())
        sides.step()
        sides.check()
        with pytest.raises(KeyError):
            sides.local.load_state_dict(first.local.state_dict())
            sides.local.step()


@pytest.mark.parametrize("name", sorted({*SHARED} - {"Adafactor", "Muon", "SparseAdam"}))
def test_an_old_state_has_numbers_for_tensors_and_fewer_keys(client, name):
    newer = {"maximize", "foreach", "fused", "capturable", "differentiable", "amsgrad"}
    newer |= {"decoupled_weight_decay", "nesterov", "centered"}
    options = {"lr": 0.1} if name == "Rprop" else {"lr": 0.1, "weight_decay": 0.3}
    with Sides(client, name, options | {"maximize": True}) as sides:
        sides.step(2)
        old = copy.deepcopy(sides.local.state_dict())
        old["param_groups"] = [{k: g[k] for k in g.keys() - newer} for g in old["param_groups"]]
        for slots in old["state"].values():
            slots |= {key: slots[key].item() for key in slots.keys() & {"eta", "mu", "mu_product"}}
            slots["step"] = int(slots["step"])
        if name == "SGD":
            old["state"] = {number: {"momentum_buffer": None} for number in range(5)}
        for optimizer in sides:
            optimizer.load_state_dict(copy.deepcopy(old))
        sides.step(2)
        if name == "SGD":
            sides.local.state.clear()  # It still lists each None.
        sides.check()


def test_adagrads_loaded_sums_hold_before_any_step(client):
    saved = torch.optim.Adagrad(tensors("Adagrad"), initial_accumulator_value=3).state_dict()
    with Sides(client, "Adagrad", {}) as sides:
        for optimizer in sides:
            optimizer.load_state_dict(copy.deepcopy(saved))
        for _ in range(2):
            sides.check()
            sides.step()


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("Adam", {"betas": (0, 0.9)}, ValueError),
        ("Adam", {"lr": "1e-3"}, TypeError),
        ("Adam", {"lr": None}, TypeError),
        ("Adam", {"lr": float("nan")}, ValueError),
        ("Adam", {"momentum": 0.9}, TypeError),
        ("Adam", {"fused": True, "foreach": True}, RuntimeError),
        ("SGD", {"nesterov": True}, ValueError),
        ("SGD", {"nesterov": True, "momentum": 0.5, "dampening": 0.5}, ValueError),
        ("SparseAdam", {"lr": 0}, ValueError),
        ("SparseAdam", {"eps": 0}, ValueError),
    ],
    ids=str,
)
def test_what_torchs_constructor_refuses(client, name, options, error):
    with pytest.raises(error):
        getattr(torch.optim, name)(tensors(name), **options)
    with pytest.raises(error):
        RemoteOptimizer(tensors(name), name, client=client, **options)


@pytest.mark.parametrize("lr", [None, "0.1"])
def test_a_rate_that_is_no_number_is_refused_at_the_step(client, lr):
    with Sides(client, "SGD", {}, [{}, {}]) as sides:
        sides.set(1, lr=lr)
        for optimizer in sides:
            sides.give_gradients(optimizer)
            with pytest.raises(TypeError):
                optimizer.step()


@pytest.mark.parametrize(
    ("name", "group"),
    [
        ("SGD", {"lr": -0.1}),
        ("SGD", {"weight_decay": -0.1}),
        ("Adam", {"betas": (0.9, 1.0)}),
        ("Adadelta", {"rho": 1.5}),
        ("Rprop", {"etas": (0.5, 1.0)}),
        ("Muon", {"adjust_lr_fn": "other"}),
    ],
    ids=str,
)
def test_what_torch_refuses_only_as_an_argument_is_refused_in_a_group_too(client, name, group):
    with pytest.raises(ValueError):
        getattr(torch.optim, name)(tensors(name), **group)
    with pytest.raises(Invalid, match=next(iter(group))):
        Sides(client, name, {}, [{}, group])
    with Sides(client, name, {}, [{}, {}]) as sides:
        sides.set(1, **group)
        with pytest.raises(Invalid, match=next(iter(group))):
            sides.step()
        assert all(map(torch.equal, sides.remote.param_groups[0]["params"], tensors(name)[::2]))


def test_an_alpha_that_gives_nan_in_torch_is_refused(client):
    params = tensors("RMSprop")
    with pytest.raises(Invalid, match="alpha"):
        RemoteOptimizer(params, "rmsprop", client=client, alpha=1.5)
    params[0].grad = torch.ones_like(params[0])
    torch.optim.RMSprop(params, alpha=1.5).step()
    assert params[0].isnan().all()


def test_asgd_refuses_the_step_that_would_leave_its_rate_infinite(client):
    with Sides(client, "ASGD", {"lr": 1, "lambd": -0.5, "alpha": 1}) as sides:
        sides.step()
        sides.give_gradients(sides.remote)
        with pytest.raises(Invalid):
            sides.remote.step()
        sides.check()


@pytest.mark.parametrize("name", SHARED)
def test_complex_parameters_are_refused(client, name):
    param = torch.zeros(2, 2, dtype=torch.complex64, requires_grad=True)
    with pytest.raises(Invalid, match="complex64"):
        RemoteOptimizer([param], name, client=client)


def test_sparseadam_refuses_a_dense_gradient(client):
    with Sides(client, "SparseAdam", {}) as sides:
        sides.form = lambda grad, _: grad
        for optimizer in sides:
            sides.give_gradients(optimizer)
            with pytest.raises(RuntimeError, match="does not support dense gradients"):
                optimizer.step()


def test_sparseadam_takes_a_gradient_by_element_only_if_its_rows_are_whole(client):
    with Sides(client, "SparseAdam", {"lr": 0.1, "eps": 0.1}) as sides:
        sides.form = lambda grad, step: some_rows(grad, step).to_dense().to_sparse()
        sides.step(3)
        sides.form = lambda grad, _: grad.relu().to_sparse()
        sides.give_gradients(sides.remote)
        with pytest.raises(Invalid, match="whole rows"):
            sides.remote.step()
        sides.check()


def test_adam_is_sparseadam_for_sparse_gradients(client):
    with Sides(client, "SparseAdam", {"lr": 0.1, "eps": 0.1}) as sides:
        sides.remote.close()
        sides.remote = RemoteOptimizer(tensors("SparseAdam"), client=client, lr=0.1, eps=0.1)
        sides.step(3)
        torch.testing.assert_close(*map(params_of, sides), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("groups", [[{}], [{"weight_decay": 0.5}]], ids=["argument", "group"])
def test_the_services_own_options_and_fused_go_with_any_rule(client, groups):
    param = torch.ones(1, dtype=torch.float64, requires_grad=True)
    param.grad = torch.ones_like(param)
    options = {"decoupled_weight_decay": True} | ({} if groups[0] else {"weight_decay": 0.5})
    optimizer = RemoteOptimizer(
        [{"params": param} | groups[0]], "rprop", client=client, lr=0.1, fused=True, **options
    )
    optimizer.step()
    assert param.item() == pytest.approx(1 - 0.1 - 0.1 * 0.5)
