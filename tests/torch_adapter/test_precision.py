"""Narrow float types, and the buffer that tensors on a device go through."""

import copy

import pytest
import torch
from torch import nn

from gradwire.torch import RemoteOptimizer, param_views
from tests.torch_adapter.twins import Twins, assert_same, perceptron, set_gradients, train

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@HALVES
def test_updates_too_small_for_the_type_add_up(client, dtype):
    param = nn.Parameter(torch.ones(3, dtype=dtype))
    param.grad = torch.ones_like(param)
    optimizer = RemoteOptimizer([param], "sgd", client=client, lr=2**-13)
    for _ in range(32):
        optimizer.step()
    assert param.tolist() == [1 - 2**-8] * 3


@HALVES
def test_the_model_is_the_rounding_of_a_float32_run(watched, proxy, dtype):
    model = perceptron(dtype)
    wide = copy.deepcopy(model).float()
    optimizers = [RemoteOptimizer(m.parameters(), "adamw", client=watched) for m in (model, wide)]
    proxy.requests.clear()
    for seed in range(6):
        set_gradients(model, seed)
        for param, source in zip(wide.parameters(), model.parameters(), strict=True):
            param.grad = source.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(model, wide.to(dtype))
    assert proxy.count("/params") == 0


@HALVES
def test_an_outside_change_costs_the_other_values_no_precision(client, dtype):
    param = nn.Parameter(torch.ones(2, dtype=dtype))
    param.grad = torch.ones_like(param)
    optimizer = RemoteOptimizer([param], "sgd", client=client, lr=2**-13)
    for step in range(32):
        param.data[1] = 2 + step
        optimizer.step()
    assert param.tolist() == [1 - 2**-8, 33]


@pytest.mark.parametrize("widest", [torch.float32, torch.float64])
def test_types_may_be_mixed(client, widest):
    dtypes = [torch.bfloat16, torch.float16, widest, torch.float32]
    params = [nn.Parameter(torch.ones(3, dtype=dtype)) for dtype in dtypes]
    for param in params:
        param.grad = torch.full_like(param, 2)
    RemoteOptimizer(params, "sgd", client=client, lr=0.125).step()
    assert [(p.dtype, p.tolist()) for p in params] == [(dtype, [0.75] * 3) for dtype in dtypes]


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 2), (torch.float32, 20_000)])
def test_a_gradient_wider_than_its_parameter_is_not_rounded_to_it(client, dtype, size):
    param = nn.Parameter(torch.zeros(size, dtype=dtype))
    param.grad_dtype = torch.float64
    param.grad = torch.full((size,), 1 + 2**-20, dtype=torch.float64)
    optimizer = RemoteOptimizer([("w", param)], "sgd", client=client, lr=1)
    optimizer.step()
    assert (optimizer.session().params()["w"] == -1 - 2**-20).all()


@pytest.mark.parametrize("model_first", [True, False])
def test_a_resumed_run_has_its_master_weights(client, model_first):
    model, resumed = perceptron(torch.bfloat16), perceptron(torch.bfloat16, seed=1)
    first, second = (RemoteOptimizer(m.parameters(), client=client) for m in (model, resumed))
    train(model, first, range(3))
    loads = [(resumed, model.state_dict()), (second, first.state_dict())]
    for target, state in loads if model_first else reversed(loads):
        target.load_state_dict(state)
    train(model, first, range(3, 6))
    train(resumed, second, range(3, 6))
    torch.testing.assert_close(
        second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0
    )
    assert first.state_dict()["state"][0]["master_weight"].dtype == torch.float32


def test_master_weights_that_torch_let_age_are_not_used(client):
    twins = Twins(client, perceptron(torch.bfloat16))
    twins.step()
    twins.local.load_state_dict(twins.remote.state_dict())
    train(twins.local_model, twins.local, range(8))
    twins.model.load_state_dict(twins.local_model.state_dict())
    twins.remote.load_state_dict(twins.local.state_dict())
    twins.step()
    twins.check(rtol=0, atol=0.01)


@pytest.fixture
def staging_buffers(monkeypatch):
    """Sends CPU tensors the way of those on a device, and lists the buffers that this takes."""
    buffers, allocate = [], param_views._staging_buffer

    def noted(size, pinned):
        buffers.append(allocate(size, pinned))
        return buffers[-1]

    monkeypatch.setattr(param_views, "_is_addressable", lambda param: False)
    monkeypatch.setattr(param_views, "_staging_buffer", noted)
    return buffers


def test_weights_and_gradients_share_one_staging_buffer(client, staging_buffers):
    twins = Twins(client, perceptron(torch.float32, hidden=6000))
    twins.step(2)
    twins.both(lambda model, _: model[0].weight.data.mul_(2))
    twins.step()
    twins.both(lambda model, _: model[2].requires_grad_(False).zero_grad())
    twins.step(2)
    twins.check()
    (buffer,) = staging_buffers
    assert 0 <= len(buffer) - sum(param.nbytes for param in twins.model.parameters()) < 256
