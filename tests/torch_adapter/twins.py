"""Two copies of a model, one stepped by torch and one by the service."""

import copy
import io

import torch
from torch import nn

from gradwire.torch import RemoteOptimizer

# Every term that a rule has is switched on, and is large enough to show within a few steps.
ADAMW = {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.3}


def perceptron(dtype=torch.float64, seed=0, hidden=5):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 3)).to(dtype)


def set_gradients(model, seed):
    """The same on every copy, so that only the optimizer can make them differ."""
    generator = torch.Generator().manual_seed(seed)
    for param in model.parameters():
        values = torch.randn(param.shape, generator=generator)
        if param.requires_grad:
            param.grad = torch.empty_like(param).copy_(values)


def train(model, optimizer, seeds):
    for seed in seeds:
        set_gradients(model, seed)
        optimizer.step()


def saved(thing):
    """Through a file, with torch's default that refuses to run code."""
    file = io.BytesIO()
    torch.save(thing.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_close(actual, expected, **tolerances):
    if not tolerances and next(expected.parameters()).dtype == torch.float64:
        tolerances = {"rtol": 1e-9, "atol": 1e-11}
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), **tolerances)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


class Twins:
    """`local` and `remote` are the optimizers, of `local_model` and `model`."""

    def __init__(self, client, model=None, kind=torch.optim.AdamW, params=None, **options):
        self.model = perceptron() if model is None else model
        self.local_model = copy.deepcopy(self.model)
        params = params or nn.Module.parameters
        options = options or ADAMW
        self.local = kind(params(self.local_model), **options)
        self.remote = RemoteOptimizer(params(self.model), kind.__name__, client=client, **options)
        self.steps = 0

    def both(self, act):
        return [act(self.local_model, self.local), act(self.model, self.remote)]

    def step(self, count=1):
        seeds = range(self.steps, self.steps + count)
        self.both(lambda model, optimizer: train(model, optimizer, seeds))
        self.steps += count

    def check(self, **tolerances):
        assert_close(self.model, self.local_model, **tolerances)
