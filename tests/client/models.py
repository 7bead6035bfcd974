"""Parameters to step, a calm run to compare with, and a call that fails."""

import numpy as np
import pytest

import gradwire
from tests.support import proxy as faults

SMALL = {"weight": (3, 4), "bias": (3,), "scale": ()}
# Large tensors with runs of small ones between, and no size a multiple of a block.
MIXED = {"a": (5,), "b": (90, 101), "c": (3, 3), "d": (), "none": (0, 2), "e": (99_011,), "f": (7,)}
ADAMW = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1}
HALVING = {"name": "sgd", "lr": 0.5}


def draw(shapes, seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def bits(tensors):
    return {name: np.asarray(array).tobytes() for name, array in tensors.items()}


def start(client, shapes=SMALL, **settings):
    params = draw(shapes, 0)
    return client.create(params, **{"optimizer": ADAMW, **settings}), params


def run(client, seeds, shapes=SMALL, **settings):
    """The bits of the parameters after a gradient from each seed."""
    session, params = start(client, shapes, **settings)
    for seed in seeds:
        session.update(params, draw(shapes, seed))
    assert bits(session.params()) == bits(params)
    session.delete()
    return bits(params)


def lose(proxy, reached, call, *arguments):
    """Make a call that gets no reply, however often it is sent."""
    proxy.choose = lambda _: faults.drop_reply if reached else faults.drop_request
    with pytest.raises(gradwire.Unreachable):
        call(*arguments)
    proxy.choose = lambda _: faults.relay
