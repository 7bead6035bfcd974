"""What the clients do, and the clock that times them. Both frameworks use this same file."""

import json
import math
import multiprocessing
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from multiprocessing.connection import wait

import numpy as np

from benchmarks.layouts import LAYOUTS, parameter_count

Arrays = list[np.ndarray]

WARM_UP_ROUNDS = 3

_forking = multiprocessing.get_context("fork")  # A hundred imports would outlast the rounds.


@dataclass(frozen=True)
class Job:
    layout: str
    clients: int
    reduce: str
    timed_rounds: int
    packed: bool = False
    """Whether the model is one flat array, and not one for each tensor."""

    @classmethod
    def from_json(cls, text: str) -> "Job":
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def rounds(self) -> int:
        """The clock stops when the last of them begins."""
        return WARM_UP_ROUNDS + self.timed_rounds + 1

    def initial_weights(self) -> Arrays:
        return self.random_arrays(seed=0, scale=1.0)

    def random_arrays(self, seed: int, scale: float) -> Arrays:
        flat = np.random.default_rng(seed).random(parameter_count(self.layout), np.float32)
        flat = (flat - 0.25) * scale
        if self.packed:
            return [flat]
        shapes = LAYOUTS[self.layout].values()
        pieces = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


class Trainer:
    """One client. It only adds a step of its own to the weights, so the framework is timed."""

    def __init__(self, job: Job, rank: int, record: "_Record") -> None:
        self.rank, self.examples = rank, 100 + 10 * rank
        self._job, self._record, self._round = job, record, 0
        self._step = job.random_arrays(seed=1 + rank, scale=0.1)

    def train(self, weights: Arrays) -> None:
        self._record.began[self._round, self.rank] = time.monotonic()
        self._round += 1
        if self._round == self._job.rounds and not self.rank:
            np.concatenate(weights, axis=None, out=self._record.weights)
        for weight, step in zip(weights, self._step, strict=True):
            weight += step


class _Record:
    """In shared memory: when each client began each round, and the weights at the last."""

    def __init__(self, job: Job) -> None:
        times = _forking.RawArray("d", job.rounds * job.clients)
        self.began = np.frombuffer(times).reshape(job.rounds, job.clients)
        self.weights = np.frombuffer(_forking.RawArray("f", parameter_count(job.layout)), "f")


def run_clients(job: Job, take_part: Callable[[Trainer], None], path: str) -> None:
    """Run each client in a process, and save the rate and the final weights at `path`."""
    record = _Record(job)

    def client(rank: int) -> None:
        take_part(Trainer(job, rank, record))

    _run_all([_forking.Process(target=client, args=[n], daemon=True) for n in range(job.clients)])
    if not record.began.all():
        raise RuntimeError("A client missed a round.")
    began = record.began.min(axis=1)
    rate = job.timed_rounds / (began[-1] - began[WARM_UP_ROUNDS])
    np.savez(path, rounds_per_second=rate, weights=record.weights)


def _run_all(processes: list[multiprocessing.Process]) -> None:
    """Stop at the first failure, since the rest would wait for that client for ever."""
    for process in processes:
        process.start()
    running = {process.sentinel: process for process in processes}
    while running:
        for sentinel in wait(running):
            (process := running.pop(sentinel)).join()
            if process.exitcode:
                raise RuntimeError("A client failed.")
