"""One worker of a fault run. It steps until it is killed, and writes down what it was told.

The model has weights under AdamW, whose gradient depends on them, so any slip spreads to every
later bit. It also has a tally under plain descent, in which each gradient marks a cell of its own.
"""

import itertools
import json
import sys
import time
import zlib

import numpy as np

from gradwire import Client

WORKERS, CELLS, WEIGHTS = 4, 4096, 4096
COMPUTE_SECONDS = 0.04


def join(client, id, mode, rank, shards=1):
    params = {
        "weights": np.linspace(-1, 1, WEIGHTS, dtype=np.float32),
        "tally": np.zeros((WORKERS, CELLS), np.float32),
    }
    session = client.create(
        params,
        id=id,
        worker=rank,
        shards=shards,
        workers={"mode": mode, "count": WORKERS if mode == "sync" else None},
        optimizer={"name": "adamw", "lr": 0.01},
        groups=[{"match": ["tally"], "name": "sgd", "lr": WORKERS if mode == "sync" else 1}],
    )
    return session, params


def gradient(params, rank, number):
    target = np.random.default_rng([rank, number]).standard_normal(WEIGHTS, np.float32)
    mark = np.zeros((WORKERS, CELLS), np.float32)
    mark[rank, number % CELLS] = -1
    return {"weights": params["weights"] - target, "tally": mark}


def digest(params):
    return zlib.crc32(b"".join(array.tobytes() for array in params.values()))


def main(urls, id, mode, shards, rank, first_number):
    rank, shards = int(rank), int(shards)
    in_parts = rank != 2 if shards > 1 else bool(rank % 2)
    client = Client(urls.split(","), patience=600, first_patience=600, parts=in_parts)
    session, params = join(client, id, mode, rank, shards)
    for count in itertools.count(int(first_number)):
        number = session.next_step if mode == "sync" else count
        time.sleep(COMPUTE_SECONDS)
        print(json.dumps({"sent": number}), flush=True)
        reply = session.update(params, gradient(params, rank, number))
        told = {"applied": reply.applied, "step": reply.step, "digest": digest(params)}
        print(json.dumps({"answered": number, **told}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
