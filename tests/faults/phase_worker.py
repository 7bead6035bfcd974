"""The callers in `phases.py`: what they do before a fault, during it and after it."""

import zlib

import numpy as np

from gradwire import Client

SIZE = 20_000  # Each of two slices is large enough to be stored in chunks.
START = np.linspace(-1, 1, SIZE, dtype=np.float32)
SETTINGS = {"optimizer": {"name": "adamw", "lr": 0.01}, "clip": {"norm": 1.0}}


def gradient(params, rank, step):
    return params - np.random.default_rng([rank or 0, step]).standard_normal(SIZE, np.float32)


def connect(urls, **options):
    return Client(urls, patience=100, first_patience=100, parts=True, **options)


def step_to(client, id, rank, step):
    """Go on from where the session is. Returns a digest of the parameters that the caller holds."""
    session, params = client.session(id, worker=rank), np.empty_like(START)
    session.load(params)
    while session.next_step < step:
        assert session.update(params, gradient(params, rank, session.next_step)).applied
    return zlib.crc32(params.tobytes())


def main(urls, id, rank, action, step, checkpoint, options):
    """Take the session from `step` to the next. If it is there already, that has been done."""
    with connect(urls, **options) as client:
        session = client.session(id, worker=rank)
        if action == "params" and session.next_step == step:
            session.set_params(START[::-1].copy())
        elif action == "restore" and session.next_step == step:
            session.restore(checkpoint)
        print("holds", step_to(client, id, rank, step + 1), flush=True)
