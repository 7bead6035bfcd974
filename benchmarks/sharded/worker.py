"""A worker with ready-made gradients, which it exchanges in rounds."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from time import perf_counter
from typing import NamedTuple

import numpy as np

from benchmarks.layouts import LAYOUTS
from gradwire import Client

Arrays = list[np.ndarray]


class Seat(NamedTuple):
    """A worker's place in a run."""

    rank: int
    workers: int
    layout: str

    def gradients(self) -> Arrays:
        return _random_arrays(self.layout, seed=1 + self.rank)


class Exchange(NamedTuple):
    """A function that does one round, and the arrays in which it leaves the result."""

    round: Callable[[], object]
    result: Arrays


Method = Callable[[Seat], AbstractContextManager[Exchange]]


class Gradwire(NamedTuple):
    """Lossless sync rounds of AdamW, through `Session.update`. The session's id is the layout."""

    urls: str
    shards: int

    @contextmanager
    def __call__(self, seat: Seat) -> Iterator[Exchange]:
        params, grads = _random_arrays(seat.layout, seed=0), seat.gradients()
        settings = {"optimizer": "adamw", "workers": {"mode": "sync", "count": seat.workers}}
        if self.shards > 1:
            settings["shards"] = self.shards
        with Client(self.urls) as client:
            session = client.create(params, id=seat.layout, worker=seat.rank, **settings)

            def update() -> None:
                if not (reply := session.update(params, grads)).applied:
                    raise RuntimeError(f"A round went without this worker's gradient: {reply}")

            yield Exchange(update, params)


class Worker:
    def start(self, method: Method, seat: Seat) -> None:
        self._ending = ExitStack()
        self._exchange = self._ending.enter_context(method(seat))

    def rounds_ms(self, count: int) -> list[float]:
        times = []
        for _ in range(count):
            began = perf_counter()
            self._exchange.round()
            times.append(1000 * (perf_counter() - began))
        return times

    def digest(self) -> str:
        digest = hashlib.sha256()
        for array in self._exchange.result:
            digest.update(array)
        return digest.hexdigest()

    def stop(self) -> None:
        self._ending.close()
        del self._exchange


def _random_arrays(layout: str, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in LAYOUTS[layout].values()]
