"""A reader gets all the slices of one step, however fast other replicas make new ones."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradwire import Client
from tests.shards.sides import contents

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("parts", [None, False])
def test_params_checkpoints_and_forks_are_of_one_step(urls, parts):
    """Each step adds 1 to every value. The trainer goes on until the reader has finished."""
    params, grads = {"w": np.zeros(40_000, "f")}, {"w": np.full(40_000, -1, "f")}
    has_read, steps = threading.Event(), []

    def train():
        while not has_read.is_set():
            session.update(params, grads)

    def note(values, step):
        assert np.unique(values).tolist() == [step]
        steps.append(step)

    with (
        Client(urls[0], patience=0) as trainer,
        Client(urls[1], parts=parts, patience=0) as reader,
        ThreadPoolExecutor(1) as pool,
    ):
        session = trainer.create(params, shards=6, optimizer={"name": "sgd", "lr": 1})
        watcher, training = reader.session(session.id), pool.submit(train)
        try:
            while len(set(steps)) < 12 and not training.done():
                watcher.load(loaded := {"w": np.empty(40_000, "f")})
                note(loaded["w"], watcher.next_step)
                file = contents(watcher.checkpoint())
                note(np.frombuffer(file["params/w"][2], "f"), file["step"] or 0)
                fork = watcher.fork(shards=2)
                note(fork.params()["w"], fork.next_step)
                fork.delete()
        finally:
            has_read.set()
        training.result()
        session.delete()
