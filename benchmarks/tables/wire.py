"""What a lossy wire does to training: a small network on the digits, from the same start."""

import statistics

import numpy as np
import torch
from sklearn.datasets import load_digits

from benchmarks.deployment import deployed
from benchmarks.tables import Rows
from gradwire import Client

_STEPS, _BATCH, _SEEDS = 600, 64, range(5)


def final_losses() -> Rows:
    with deployed() as url, Client(url) as client:
        losses = {
            wire: [final_loss(client, wire, seed) for seed in _SEEDS]
            for wire in (None, "bfloat16", "int8")
        }
    rows: Rows = [["`wire`", "final loss, mean of 5 seeds", "furthest from lossless"]]
    for wire, own in losses.items():
        furthest = np.abs(np.divide(own, losses[None]) - 1).max()
        rows.append(
            [
                f"`{wire}`" if wire else "none",
                f"{statistics.mean(own):.5f}",
                wire and f"{furthest:.2%}",
            ]
        )
    return rows


def final_loss(client: Client, wire: str | None, seed: int) -> float:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    params = [param.detach().numpy() for param in model.parameters()]
    session = client.create(params, optimizer={"name": "adamw", "lr": 3e-3}, wire=wire)
    for batch in torch.randint(len(labels), (_STEPS, _BATCH)):
        loss = torch.nn.functional.cross_entropy(model(images[batch]), labels[batch])
        session.update(
            params, [g.numpy() for g in torch.autograd.grad(loss, [*model.parameters()])]
        )
    session.delete()
    return torch.nn.functional.cross_entropy(model(images), labels).item()
