"""DiLoCo: workers train alone with their own AdamW, and meet only once in many steps.

Start `gradwire serve` first, or name another service in GRADWIRE_URL. Needs torch and
scikit-learn. Threads stand for machines: they share nothing but the session's id.
"""

import secrets
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from digits import load_data
from torch import nn

from gradwire import Client, LocalRounds

WORKERS, ROUNDS, LOCAL_STEPS, BATCH_SIZE = 4, 10, 25, 32


def new_model():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def train(client, id, images, labels, rank, model):
    images, labels = images[rank::WORKERS], labels[rank::WORKERS]
    generator = torch.Generator().manual_seed(rank)
    inner = torch.optim.AdamW(model.parameters(), lr=0.003)
    workers = {"mode": "sync", "count": WORKERS}
    # The weights get the outer optimizer, and BatchNorm's statistics are averaged.
    rounds = LocalRounds(client, model, "diloco", id=id, worker=rank, workers=workers)
    for _ in range(ROUNDS):
        for _ in range(LOCAL_STEPS):
            batch = torch.randint(len(labels), (BATCH_SIZE,), generator=generator)
            inner.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()
            inner.step()
        rounds.sync(weight=len(labels), loss=loss.item())  # The outer step: Nesterov momentum.


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    images, held_out_images, labels, held_out_labels = map(torch.tensor, load_data())
    models = [new_model() for _ in range(WORKERS)]  # The first to join gives all its weights.
    id = f"diloco-{secrets.token_hex(4)}"
    with Client() as client, ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(partial(train, client, id, images.float(), labels), range(WORKERS), models))
        session = client.session(id)
        for point in session.history():
            print(f"Round {point['step']:2}: loss {point['loss']:.3f}")
        session.delete()
    print(f"Each worker took {ROUNDS * LOCAL_STEPS} steps and sent {ROUNDS} differences.")
    for rank, model in enumerate(models):
        guesses = model.eval()(held_out_images.float()).argmax(dim=1)
        print(f"Worker {rank}: held-out accuracy {(guesses == held_out_labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
