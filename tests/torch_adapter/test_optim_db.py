"""The inputs with which torch tests its own optimizers."""

import subprocess
import sys
import warnings

import pytest
import torch

from gradwire import Invalid
from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.sides import SHARED, Sides, params_of, remembering_client, tensors

# Importing these freezes torch's backend flags and loads another Hypothesis profile.
SAVE_THE_DATABASE = """
import sys, torch
from torch.testing._internal import common_optimizers as db

def entry(info):
    inputs = db._get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info)
    errors = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    return {
        "inputs": [one.kwargs for one in inputs],
        "plain": [one.kwargs for one in info.optim_inputs_func("cpu")],
        "capturable": [
            one.kwargs for one in info.optim_inputs_func("cuda") if one.kwargs.get("capturable")
        ],
        "errors": [
            (e.optimizer_error_input.params, e.optimizer_error_input.kwargs, e.error_type,
             e.error_regex)
            for e in errors
        ],
        "takes_sparse": info.supports_sparse or info.only_supports_sparse_grads,
    }

torch.save({info.name: entry(info) for info in db.optim_db}, sys.argv[1])
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(service):
    with remembering_client(service) as client:
        yield client


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("optim_db") / "inputs.pt"
    subprocess.run([sys.executable, "-c", SAVE_THE_DATABASE, path], check=True)
    return torch.load(path, weights_only=False)


def test_lbfgs_takes_every_input_and_finds_the_minimum(client, database):
    assert database.keys() == {*SHARED, "LBFGS"}
    for options in database["LBFGS"]["inputs"]:
        param = torch.zeros(3, requires_grad=True)
        optimizer = RemoteOptimizer([param], "LBFGS", client=client, **options)

        def closure(param=param):
            param.grad = None
            (loss := (param - torch.arange(3)).square().sum()).backward()
            return loss

        assert optimizer.step(closure) == 5
        assert param.tolist() == pytest.approx([0, 1, 2], abs=1e-3)


@pytest.mark.parametrize("name", SHARED)
def test_each_input_gives_torchs_weights_and_state(client, database, name):
    for options in database[name]["inputs"]:
        if options.get("differentiable"):
            with pytest.raises(Invalid, match="cannot be differentiable"):
                RemoteOptimizer(tensors(name), name, client=client, **options)
            continue
        print(options)  # Shown if it fails.
        with Sides(client, name, options, dtype=torch.float32) as sides:
            sides.step(7)  # RAdam's adaptive steps start at the sixth.
            sides.check()


@pytest.mark.parametrize("name", SHARED)
def test_each_input_does_so_as_one_of_three_groups_and_across_a_load(client, database, name):
    # Products with a float32 rate would be rounded to float32, in torch alone.
    inputs = [
        {key: value.double() if torch.is_tensor(value) else value for key, value in one.items()}
        for one in database[name]["plain"]
    ]
    for place in range(0, len(inputs), 3):
        groups = (inputs * 2)[place : place + 3]
        print(groups)
        with Sides(client, name, {}, groups) as sides:
            sides.step(4)
            sides.check()
            sides.swap_states()
            sides.step(2)
            sides.check()


def test_the_inputs_for_cuda_graphs_give_the_numbers_of_an_ordinary_step(client, database):
    cases = [(name, options) for name in SHARED for options in database[name]["capturable"]]
    assert cases
    for name, options in cases:
        print(name, options)
        with Sides(client, name, options, dtype=torch.float32) as sides:
            sides.local.param_groups[0]["capturable"] = False  # torch refuses it on a CPU.
            sides.step(3)
            sides.local.param_groups[0]["capturable"] = True
            sides.check()


@pytest.mark.parametrize("name", SHARED)
def test_each_error_input_is_refused(client, database, name):
    for params, options, error, message in database[name]["errors"]:
        params = tensors(name, torch.float32) if params is None else params
        if message == "Muon only supports 2D parameters":  # Ours gives the others to AdamW.
            check_that_muon_uses_adamw(client, *params)
            continue
        if "complex" in message:  # For every rule, and so before the first step.
            error, message = Invalid, "complex64|real floating-point"
        elif "requires dense parameter" in message:
            message = "ordinary dense tensor"
        with warnings.catch_warnings(), pytest.raises(error, match=message):
            warnings.simplefilter("error", UserWarning)
            RemoteOptimizer(params, name, client=client, **options)


def check_that_muon_uses_adamw(client, param):
    twin = param.clone()
    param.grad = twin.grad = torch.ones_like(param)
    RemoteOptimizer([param], "muon", client=client, lr=0.1).step()
    torch.optim.AdamW([twin], lr=0.1, weight_decay=0.1).step()
    torch.testing.assert_close(param, twin)


@pytest.mark.parametrize("name", SHARED)
def test_sparse_gradients_are_taken_or_refused_as_in_torch(client, database, name):
    takes_sparse = database[name]["takes_sparse"]
    for options in database[name]["plain"][: None if takes_sparse else 1]:
        print(options)
        with Sides(client, name, options, dtype=torch.float32) as sides:
            sides.form = lambda grad, _: grad.to_sparse()
            if takes_sparse and not options.get("weight_decay"):
                sides.step(3)
                sides.check()
                continue
            for optimizer in sides:
                sides.give_gradients(optimizer)
            with pytest.raises(RuntimeError, match="sparse"):
                sides.local.step()
            if name == "Adam":  # Ours is SparseAdam too.
                assert sides.remote.step() is None and sides.remote.last.applied
                continue
            with pytest.raises(RuntimeError, match="sparse"):
                sides.remote.step()
            assert all(map(torch.equal, params_of(sides.remote), tensors(name, torch.float32)))
