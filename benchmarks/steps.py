"""Gradwire doing what the peers do: float32 AdamW steps through `session.update`."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.peers.caller import random_arrays
from benchmarks.timing import median_ms, per_second
from gradwire import Client

# Two snapshots of a large model, after which Redis takes no new memory. Then as many are timed.
_STEPS_TO_SETTLE = 18


@contextmanager
def stepping(client: Client, layout: str, **settings: Any) -> Iterator[Callable[[], object]]:
    dtype = settings.get("dtype", "float32")
    params, grads = ([a.astype(dtype, copy=False) for a in random_arrays(layout)] for _ in "pg")
    session = client.create(params, **{"optimizer": "adamw", **settings})
    yield partial(session.update, params, grads)
    session.delete()


def settled_median_ms(step: Callable[[], object]) -> float:
    for _ in range(_STEPS_TO_SETTLE):
        step()
    return median_ms(step, fewest=_STEPS_TO_SETTLE)


def step_ms(url: str, layout: str, **settings: Any) -> float:
    with Client(url) as client, stepping(client, layout, **settings) as step:
        return settled_median_ms(step)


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
