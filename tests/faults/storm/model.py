"""The model that the fault run trains.

It has weights under AdamW, whose gradient depends on them, so any slip spreads to every later bit.
It also has a tally under plain descent, in which each gradient marks a cell of its own. A plain
gradient is large enough to be stored in chunks, and a lossy one is not.
"""

import zlib

import numpy as np

RANKS, CELLS, SHAPE = 3, 1024, (64, 96)
SETTINGS = {
    "optimizer": {"name": "adamw", "lr": 0.01},
    "groups": [{"match": ["tally"], "name": "sgd", "lr": 1}],
    "reduce": "sum",
}


def first_params():
    weights = np.linspace(-1, 1, np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
    return {"weights": weights, "tally": np.zeros(RANKS * CELLS, np.float32)}


def gradient(params, rank, number):
    target = np.random.default_rng([rank, number]).standard_normal(SHAPE, np.float32)
    mark = np.zeros((RANKS, CELLS), np.float32)
    mark[rank, number % CELLS] = -1
    return {"weights": params["weights"] - target, "tally": mark.ravel()}


def tally(params):
    """How often each rank's cells were marked. A codec leaves each count a little off."""
    return np.rint(params["tally"]).astype(int).reshape(RANKS, CELLS)


def digest(arrays):
    return zlib.crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
