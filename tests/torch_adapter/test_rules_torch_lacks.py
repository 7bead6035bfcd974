"""Rules that `torch.optim` has no class for, and whose state is more than moments."""

import copy

import pytest
import torch

from gradwire import Invalid
from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.twins import assert_close, assert_same, perceptron, saved

pytestmark = pytest.mark.slow

OPTIONS = {
    "prodigy": {"d0": 0.01, "weight_decay": 0.1},
    "soap": {"lr": 0.05, "precondition_frequency": 3},
}


def groups_of(model):
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), "weight_decay": 0}]


def fit(model, optimizer, steps):
    for step in steps:
        inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
        inputs = inputs.to(model[0].weight.dtype)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :3]).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_saved_state_resumes_on_the_same_bits(client, name, dtype):
    model = perceptron(dtype)
    optimizer = RemoteOptimizer(groups_of(model), name, client=client, **OPTIONS[name])
    fit(model, optimizer, range(8))
    twin, state = copy.deepcopy(model), saved(optimizer)
    resumed = RemoteOptimizer(groups_of(twin), name, client=client)
    resumed.load_state_dict(state)
    fit(model, optimizer, range(8, 16))
    fit(twin, resumed, range(8, 16))
    assert resumed.session().id != optimizer.session().id
    assert_same(twin, model)


def test_prodigy_follows_its_oracle_through_a_scheduler_and_edited_weights(client):
    from pytorch_optimizer import Prodigy

    ours, theirs = perceptron(), perceptron()
    remote = RemoteOptimizer(groups_of(ours), "prodigy", client=client, **OPTIONS["prodigy"])
    local = Prodigy(groups_of(theirs), **OPTIONS["prodigy"])
    for model, optimizer in (ours, remote), (theirs, local):
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        for step in range(16):
            fit(model, optimizer, [step])
            scheduler.step()
            if step == 3:
                model[0].weight.detach().mul_(0.9)
    assert_close(ours, theirs, rtol=1e-5, atol=1e-6)  # The oracle's sums are in float32.
    d = remote.state[ours[0].weight]["d"].item()
    assert d == pytest.approx(local.param_groups[0]["d"], rel=1e-5)
    assert d > 0.02


def test_prodigys_groups_must_agree_on_its_estimate(client):
    first, second = groups_of(model := perceptron())
    with pytest.raises(Invalid, match="need the same d_coef"):
        fit(model, RemoteOptimizer([first, second | {"d_coef": 2}], "prodigy", client=client), [0])


def test_a_users_own_entry_is_not_taken_for_another_rules_state(service):
    w = torch.zeros(2, requires_grad=True)
    w.grad = torch.ones(2)
    (local := torch.optim.Adam([w])).step()
    local.state[w] |= {"d": 1.0, "s": torch.ones(2), "Q": "mine"}
    (remote := RemoteOptimizer([w], "adam", url=service.url)).load_state_dict(local.state_dict())
    assert remote.state[w]["Q"] == "mine"
    (other := RemoteOptimizer([w], "prodigy", url=service.url)).step()
    with pytest.raises(Invalid, match="another optimizer's"):
        remote.load_state_dict(other.state_dict())
