"""Real backward passes, in mixed precision too, end where torch's own optimizers do.

GRADWIRE_TEST_DEVICE=cuda puts the models on a GPU.
"""

import copy

import pytest
import torch
from torch import nn

from gradwire import Client, LocalRounds
from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.test_overlap import DEVICE, LEARNING, loss_of, network
from tests.torch_adapter.twins import ADAMW, assert_close, saved

STEPS = 8
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture
def in_parts(service):
    with Client(service.url, parts=True) as client:
        yield client


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("precision", [None, torch.bfloat16, torch.float16], ids=str)
def test_steps_match_torchs(in_parts, precision, overlap):
    """The twin gets the same gradients, since low precision magnifies any difference in weights."""
    twin = copy.deepcopy(model := network())
    local = torch.optim.AdamW(twin.parameters(), **ADAMW)
    remote = RemoteOptimizer(model.parameters(), "adamw", client=in_parts, overlap=overlap, **ADAMW)
    is_scaled = precision is torch.float16
    scalers = [torch.amp.GradScaler(DEVICE, 1024, enabled=is_scaled) for _ in range(2)]
    for step in range(STEPS):
        remote.zero_grad()
        with torch.autocast(DEVICE, precision, enabled=precision is not None):
            loss = loss_of(model, step) * (torch.inf if is_scaled and step == 4 else 1)
        scalers[0].scale(loss).backward()
        scalers[1].scale(loss)
        for theirs, own in zip(twin.parameters(), model.parameters(), strict=True):
            theirs.grad = own.grad.clone()
        for scaler, optimizer in zip(scalers, (remote, local), strict=True):
            scaler.step(optimizer)
            scaler.update()
    assert_close(model, twin, **CLOSE)
    torch.testing.assert_close(saved(remote)["state"], saved(local)["state"], check_device=False)
    assert remote.state[model[0].bias]["exp_avg"].device == model[0].bias.device
    assert remote.state[model[0].bias]["step"] == STEPS - is_scaled
    assert remote.early_steps == (STEPS - LEARNING if overlap and not is_scaled else 0)


def test_rounds_match_torchs_outer_optimizer(client):
    model = network(torch.float64).insert(1, nn.BatchNorm1d(128).to(DEVICE, torch.float64))
    twin, start = copy.deepcopy(model), copy.deepcopy(model)
    outer = torch.optim.SGD(start.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    rounds = LocalRounds(client, model, "diloco")
    for first in range(0, 9, 3):
        for each in model, twin:
            inner = torch.optim.SGD(each.parameters(), lr=0.1)
            for seed in range(first, first + 3):
                inner.zero_grad()
                loss_of(each, seed).backward()
                inner.step()
        rounds.sync()
        for shared, trained in zip(start.parameters(), twin.parameters(), strict=True):
            shared.grad = (shared - trained).detach()
        outer.step()
        twin.load_state_dict(dict(start.named_parameters()), strict=False)
    assert_close(model, twin)


@pytest.mark.skipif(DEVICE == "cpu", reason="It compares another device with the CPU.")
def test_fragments_in_the_background_end_as_on_the_cpu(client):
    def train(device):
        model = network(torch.float64).to(device)
        inner = torch.optim.SGD(model.parameters(), lr=0.1)
        with LocalRounds(client, model, "diloco", local_steps=4, fragments=2, delay=1) as rounds:
            for step in range(12):
                inner.zero_grad()
                model(torch.eye(128)[step].to(model[0].bias)).square().mean().backward()
                inner.step()
                rounds.step()
        return model.cpu()

    assert_close(train(DEVICE), train("cpu"))
