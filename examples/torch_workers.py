"""Two processes fit one model, each on its own data. Start `gradwire serve` first.

They share nothing but the session's id, so they could as well be on two machines.
"""

import secrets
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch import nn

from gradwire import Client
from gradwire.torch import RemoteOptimizer

WORKERS = 2


def train(id: str, rank: int) -> list[float]:
    torch.manual_seed(rank)
    inputs = torch.randn(64, 2)
    targets = inputs @ torch.tensor([[2.0], [-3.0]])
    model = nn.Linear(2, 1, bias=False)  # The first worker's weights become everyone's.
    optimizer = RemoteOptimizer(
        model.parameters(), "sgd", lr=0.1, id=id, workers=WORKERS, worker=rank
    )
    for _ in range(60):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step(loss=loss, weight=len(inputs))
    optimizer.close()
    return [round(weight, 2) for weight in model.weight[0].tolist()]


if __name__ == "__main__":
    id = f"torch-workers-{secrets.token_hex(4)}"
    with ProcessPoolExecutor(WORKERS) as pool:
        for rank, weights in enumerate(pool.map(partial(train, id), range(WORKERS))):
            print(f"Worker {rank}: weights {weights}")
    with Client() as client:
        client.session(id).delete()
