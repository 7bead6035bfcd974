"""One worker: a process on a host of its own, which does what its team's leader tells it."""

from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import NamedTuple

import psutil
import torch
import torch._dynamo  # Optimizers import this, slowly, so do it once before the workers fork.

from benchmarks.training import job
from benchmarks.training.methods import Method, Seat
from benchmarks.training.switch import DEVICE


class Stretch(NamedTuple):
    """Steps in a row: how long each took, and the bytes that crossed the worker's link in all."""

    steps_ms: list[float]
    sent_bytes: int
    received_bytes: int


class Worker:
    def __init__(self) -> None:
        torch.set_num_threads(1)

    def start(self, seat: Seat, method: Method, seed: int, length: int) -> None:
        self._seat, self._seed, self._steps, self._ending = seat, seed, 0, ExitStack()
        self._model = job.Transformer(seed)
        self._training = self._ending.enter_context(method.join(self._model, seat))
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._training.optimizer, partial(job.share_of_rate, length)
        )

    def train(self, steps: int) -> Stretch:
        before = psutil.net_io_counters(pernic=True)[DEVICE]
        times = [self._step_ms() for _ in range(steps)]
        after = psutil.net_io_counters(pernic=True)[DEVICE]
        sent, received = after.bytes_sent - before.bytes_sent, after.bytes_recv - before.bytes_recv
        return Stretch(times, sent, received)

    def share_of_loss(self) -> float:
        return job.held_out_loss(self._model, self._seat.rank, self._seat.links.workers)

    def stop(self) -> None:
        self._ending.close()
        del self._training, self._schedule  # DDP keeps its connections for as long as it exists.

    def _step_ms(self) -> float:
        began = perf_counter()
        module, optimizer, after_step = self._training
        optimizer.zero_grad()
        module(job.batch(self._seed, self._seat.rank, self._steps)).backward()
        optimizer.step()
        self._schedule.step()
        self._steps += 1
        after_step(self._steps)
        return 1000 * (perf_counter() - began)
