"""Tail latency, memory and recovery: what must stay bounded however the service is used."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from multiprocessing.synchronize import Event
from time import perf_counter, sleep

import numpy as np
import psutil

import gradwire
from benchmarks.deployment import local
from benchmarks.layouts import parameter_count
from benchmarks.steps import stepping
from benchmarks.tables import Rows, shown
from benchmarks.timing import samples_ms
from gradwire import Client

_MIB = 1 << 20

# Enough for the large table's journal to fill, and its snapshot to be counted.
_SPARSE_STEPS = 17_000


def budgets() -> Rows:
    measures = _tails, _memory_of_a_large_model, _memory_over_time, _recovery, _sparse_rows
    return [["", "measured"], *(row for measure in measures for row in measure())]


def _tails() -> Rows:
    with local() as (service, _), Client(service.url) as client, stepping(client, "linear") as step:
        alone = samples_ms(step, fewest=10_000)
        spawning = multiprocessing.get_context("spawn")
        began = spawning.Event()
        neighbour = spawning.Process(target=_step_for_ever, args=(service.url, began))
        neighbour.start()
        began.wait()
        beside = samples_ms(step, seconds=10)
        neighbour.kill()
    median, tail = np.percentile(alone, [50, 99])
    return [
        [
            "`linear`, 99th percentile of 10,000 steps",
            f"{shown(tail)} ms, {tail / median:.1f} medians",
        ],
        [
            "the same while another session steps `resnet18`",
            f"{shown(np.percentile(beside, 99))} ms",
        ],
    ]


def _step_for_ever(url: str, began: Event) -> None:
    with Client(url) as client, stepping(client, "resnet18") as step:
        while True:
            step()
            began.set()


@contextmanager
def _peak(read: Callable[[], int]) -> Iterator[list[int]]:
    """The first reading and the highest, of one every few milliseconds."""
    readings, running = [read()] * 2, True

    def watch() -> None:
        while running:
            readings[1] = max(readings[1], read())
            sleep(0.003)

    with ThreadPoolExecutor(1) as watcher:
        watcher.submit(watch)
        try:
            yield readings
        finally:
            running = False


@contextmanager
def _watched() -> Iterator[tuple[Client, Callable[[], int], Callable[[], int]]]:
    """A client, and what reads the resident memory of the service and of Redis."""
    with local() as (service, redis), Client(service.url) as client:
        with stepping(client, "linear") as step:
            step()
        ours, theirs = psutil.Process(service.pid), psutil.Process(redis.pid)
        yield client, lambda: ours.memory_info().rss, lambda: theirs.memory_info().rss


def _memory_of_a_large_model() -> Rows:
    model = 4 * parameter_count("resnet18")
    with (
        _watched() as (client, service_bytes, redis_bytes),
        _peak(service_bytes) as service,
        _peak(redis_bytes) as redis,
        stepping(client, "resnet18") as step,
    ):
        samples_ms(step, fewest=100)
    return [
        [f"{name}'s peak memory over 100 steps of `resnet18`",
         f"{first / _MIB:.0f} MiB + {(most - first) / model:.1f} models"]
        for name, (first, most) in {"the service": service, "Redis": redis}.items()
    ]  # fmt: skip


def _memory_over_time() -> Rows:
    thousands = []
    with _watched() as (client, service_bytes, redis_bytes), stepping(client, "mlp") as step:
        for _ in range(5):
            with _peak(service_bytes) as service, _peak(redis_bytes) as redis:
                samples_ms(step, seconds=0, fewest=1000)
            thousands.append((service[1] // _MIB, redis[1] // _MIB))
    by_process = zip(("the service", "Redis"), zip(*thousands, strict=True), strict=True)
    return [
        [f"{name}'s peak in each 1,000 of 5,000 `mlp` steps", f"{', '.join(map(str, peaks))} MiB"]
        for name, peaks in by_process
    ]


def _recovery() -> Rows:
    seconds = []
    with (
        local() as (service, _),
        Client(service.url) as client,
        stepping(client, "resnet18") as step,
    ):
        for _ in range(10):  # Past a snapshot, so every length of journal is met.
            service.restart()
            began = perf_counter()
            step()
            seconds.append(perf_counter() - began)
    return [["first `resnet18` step after `kill -9`, worst of 10", f"{shown(max(seconds))} s"]]


def _sparse_rows() -> Rows:
    small, large = _sparse_means_ms(20_000), _sparse_means_ms(2_000_000)
    return [
        [
            f"1,000 rows of 20,000 and 2,000,000 by 64, mean of the {which} {_SPARSE_STEPS:,}",
            f"{shown(few)} and {shown(many)} ms, {many / few:.2f} times",
        ]
        for which, few, many in zip(("first", "next"), small, large, strict=True)
    ]


def _sparse_means_ms(rows: int) -> list[float]:
    """While Redis and the moments take their memory from the system, and afterwards."""
    rng = np.random.default_rng(0)
    table, values = np.ones((rows, 64), np.float32), rng.standard_normal((1000, 64), np.float32)
    picks = [np.sort(rng.choice(rows, 1000, replace=False)) for _ in range(_SPARSE_STEPS)]
    with local() as (service, _), Client(service.url) as client:
        session, each = client.create(table, optimizer="adam"), cycle(picks)

        def step() -> None:
            session.update(table, gradwire.Rows(next(each), values))

        return [statistics.mean(samples_ms(step, seconds=0, fewest=len(picks))) for _ in range(2)]
