"""What a lossy wire does to training: a small network on the digits, from the same start."""

import numpy as np
import torch
from sklearn.datasets import load_digits

from benchmarks.deployment import deployed
from benchmarks.tables import Rows
from gradwire import Client

_STEPS, _BATCH, _SEEDS = 600, 64, range(20)
_RUNS = {
    "lossless": {},
    "`bfloat16`": {"wire": "bfloat16"},
    "`int8`": {"wire": "int8"},
    "lossless, from a start moved by 0.1%": {"nudge": 1e-3},
}


def final_losses() -> Rows:
    torch.set_num_threads(1)
    with deployed() as url, Client(url) as client:
        losses = {
            name: np.array([final_loss(client, seed, **run) for seed in _SEEDS])
            for name, run in _RUNS.items()
        }
    rows: Rows = [[f"{len(_SEEDS)} seeds", "mean final loss", "against lossless", "furthest seed"]]
    for name, own in losses.items():
        mean, each = own.mean() / losses["lossless"].mean() - 1, abs(own / losses["lossless"] - 1)
        gaps = [f"{mean:+.2%}", f"{each.max():.2%}"] if _RUNS[name] else [None, None]
        rows.append([name, f"{own.mean():.5f}", *gaps])
    return rows


def final_loss(client: Client, seed: int, wire: str | None = None, nudge: float = 0) -> float:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    params = [param.detach().numpy() for param in model.parameters()]
    for array in params:
        array *= 1 + nudge * np.random.default_rng(seed).standard_normal(array.shape)
    session = client.create(params, optimizer={"name": "adamw", "lr": 3e-3}, wire=wire)
    for batch in torch.randint(len(labels), (_STEPS, _BATCH)):
        loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
        session.update(
            params, [g.numpy() for g in torch.autograd.grad(loss, [*model.parameters()])]
        )
    session.delete()
    return torch.nn.functional.cross_entropy(model(images), labels).item()
