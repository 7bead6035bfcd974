"""Gradwire doing what the peers do: float32 AdamW steps through `session.update`."""

import multiprocessing
import re
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import httpx

from benchmarks.layouts import parameter_count
from benchmarks.peers.caller import random_arrays
from benchmarks.timing import SECONDS, per_second, samples_ms
from gradwire import Client

_FEWEST_STEPS = 16
# A smaller model's timing spans dozens of snapshots, or they cost next to nothing.
_FEWEST_PARAMETERS_TO_ALIGN = 2_000_000
_MOST_STEPS_TO_SETTLE = 1000


@contextmanager
def stepping(client: Client, layout: str, **settings: Any) -> Iterator[Callable[[], object]]:
    dtype = settings.get("dtype", "float32")
    params, grads = ([a.astype(dtype, copy=False) for a in random_arrays(layout)] for _ in "pg")
    session = client.create(params, **{"optimizer": "adamw", **settings})
    yield partial(session.update, params, grads)
    session.delete()


def snapshot_cycle(step: Callable[[], object], url: str) -> int:
    """Step until the service has taken two snapshots, and return the steps from one to the next.

    After two, Redis takes no new memory from the system.
    """
    snapshots, before = [], 0.0
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        for number in range(_MOST_STEPS_TO_SETTLE):
            step()
            metrics = http.get("/metrics").raise_for_status().text
            journal = float(re.search(r"^gradwire_journal_bytes\S* (\S+)", metrics, re.M)[1])
            if journal < before:
                snapshots.append(number)
            if len(snapshots) == 2:
                return snapshots[1] - snapshots[0]
            before = journal
    raise RuntimeError(f"{_MOST_STEPS_TO_SETTLE} steps did not lead to two snapshots.")


def settled_samples_ms(
    step: Callable[[], object], url: str, layout: str, seconds: float = SECONDS
) -> list[float]:
    """The time of each step, over whole snapshot cycles."""
    is_large = parameter_count(layout) >= _FEWEST_PARAMETERS_TO_ALIGN
    if not is_large:
        samples_ms(step, seconds / 10, _FEWEST_STEPS)
    return samples_ms(step, seconds, _FEWEST_STEPS, snapshot_cycle(step, url) if is_large else 1)


def settled_mean_ms(
    step: Callable[[], object], url: str, layout: str, seconds: float = SECONDS
) -> float:
    return statistics.fmean(settled_samples_ms(step, url, layout, seconds))


def steps_ms(url: str, layout: str, **settings: Any) -> list[float]:
    with Client(url) as client, stepping(client, layout, **settings) as step:
        return settled_samples_ms(step, url, layout)


def steps_per_second(url: str, layout: str, count: int) -> float:
    """Of `count` processes together, each with a session of its own."""
    return count * _rate(url, layout, [{} for _ in range(count)])


def rounds_per_second(url: str, layout: str, count: int, mode: str = "sync") -> float:
    """Of `count` processes on one session. Outside sync mode, a round is a step of each."""
    options = {"sync": {"count": count}, "async": {}, "ssp": {"count": count, "max_lead": 3}}
    shared = {"id": "rounds", "workers": {"mode": mode, **options[mode]}}
    rate = _rate(url, layout, [{**shared, "worker": worker} for worker in range(count)])
    with Client(url) as client:
        client.session("rounds").delete()
    return rate


def _rate(url: str, layout: str, callers: list[dict[str, Any]]) -> float:
    spawning, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for settings in callers:
        ours, theirs = spawning.Pipe()
        pipes.append(ours)
        processes.append(spawning.Process(target=_call, args=(url, layout, settings, theirs)))
        processes[-1].start()

    def repeat(steps: int) -> None:
        for pipe in pipes:
            pipe.send(steps)
        for pipe in pipes:
            pipe.recv()

    repeat(0)
    rate = per_second(repeat)
    for process in processes:
        process.terminate()
        process.join()
    return rate


def _call(url: str, layout: str, settings: dict[str, Any], orders: Connection) -> None:
    with Client(url) as client, stepping(client, layout, **settings) as step:
        while True:
            for _ in range(orders.recv()):
                step()
            orders.send(None)
