"""`bounds` and `stop` with the rules that take one evaluation a step."""

import secrets

import pytest
import torch

from gradwire import Client, Invalid, NotFound
from gradwire.torch import RemoteOptimizer


def descend(optimizer, param, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := param.square().sum()).backward()
        optimizer.step(loss=loss)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bounds_by_parameter_hold_with_overlap_too(service, dtype):
    param = torch.ones(2, 10_000, dtype=dtype, requires_grad=True)
    lows = torch.tensor([[0.25], [0.5]], requires_grad=True)
    with Client(service.url, parts=True) as client:
        bounds = {param: (lows, torch.inf)}
        optimizer = RemoteOptimizer([param], "adam", lr=0.2, bounds=bounds, client=client)
        descend(optimizer, param, 8)
    assert (param == lows).all()


def test_a_bound_that_the_parameters_type_cannot_hold_is_refused(client):
    param = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(Invalid, match=r"cannot hold 0\.1, .* Write 0\.099609375"):
        RemoteOptimizer([param], bounds=(0, 0.1), client=client)
    session = RemoteOptimizer([param], client=client).session()
    with pytest.raises(Invalid, match="cannot hold"):
        session.patch(bounds=(0, 0.1))
    assert not session.info().get("bounds")


def test_a_start_outside_the_bounds_leaves_no_session(client):
    id, model = secrets.token_hex(8), torch.nn.Linear(1, 1)
    with pytest.raises(Invalid, match="'bias' is"):
        RemoteOptimizer(model.named_parameters(), bounds={"bias": (5, 6)}, client=client, id=id)
    with pytest.raises(NotFound):
        client.session(id)


def test_stop_ends_on_the_best_point_also_after_a_resume(client):
    def make():
        param = torch.tensor([0.1], requires_grad=True)
        return RemoteOptimizer([param], "sgd", lr=7, stop={"max_steps": 4}, client=client), param

    (first, before), (second, param) = make(), make()
    start = param.item()
    descend(first, before, 2)
    second.load_state_dict(first.state_dict())
    param.data.copy_(before)
    descend(second, param, 1)
    assert not second.last.done and abs(param.item()) > 100
    descend(second, param, 3)
    assert second.last.done and not second.last.converged and param.item() == start
