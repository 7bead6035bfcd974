"""A team of workers, with a thread standing for each process."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gradwire.torch import RemoteOptimizer
from tests.torch_adapter.twins import ADAMW, assert_close, assert_same, perceptron

INPUTS = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SHARDS = INPUTS.split([1, 2, 3])
ASYNC = {"mode": "async"}


@pytest.fixture(autouse=True)
def quick_roll_calls(monkeypatch):
    monkeypatch.setattr("gradwire.team._PAUSES_TO_ANSWER", 8)
    monkeypatch.setattr("gradwire.team._RESTART_SECONDS", 0)


def join(client, id, worker, workers=3, **more):
    """Each starts from other weights, so all but the first must take the session's."""
    model = perceptron(seed=worker)
    run = {"id": id, "workers": workers, "worker": worker, **more}
    return model, RemoteOptimizer(model.parameters(), "adamw", client=client, **run, **ADAMW)


def team(client, size=3, workers=None, **more):
    id = secrets.token_hex(8)
    return [join(client, id, worker, workers or size, **more) for worker in range(size)]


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
