"""Federated rounds beside Flower's."""

from dataclasses import replace

import numpy as np

from benchmarks.deployment import STORES, deployed
from benchmarks.federated import Result, with_flower, with_gradwire
from benchmarks.federated.job import Job
from benchmarks.tables import Cell, Rows, with_ratio

_STRATEGIES = {"mean": "FedAvg", "median": "median"}
# Each count is whole snapshot cycles on every store: those are 4 or 5 rounds, 1 or 2, and then 1.
_TIMED_ROUNDS = {("mlp", 10): 200, ("char-gpt", 10): 40, ("mlp", 100): 20, ("char-gpt", 100): 6}


def against_flower() -> Rows:
    rows: Rows = [["rounds a second", "Flower", "Flower, one array", *STORES.values()]]
    for (layout, clients), timed_rounds in _TIMED_ROUNDS.items():
        for reduce, strategy in _STRATEGIES.items():
            cells = _measure(Job(layout, clients, reduce, timed_rounds))
            rows.append([f"`{layout}`, {clients} clients, {strategy}", *cells])
    return rows


def _measure(job: Job) -> list[Cell]:
    flower = [with_flower(job), with_flower(replace(job, packed=True))]
    cells: list[Cell] = [each.rounds_per_second for each in flower]
    fastest = max(each.rounds_per_second for each in flower)
    for store in STORES:
        with deployed(store) as url:
            ours = with_gradwire(job, url)
        for theirs in flower:
            _require_same_weights(job, ours, theirs)
        cells.append(with_ratio(ours.rounds_per_second, ours.rounds_per_second / fastest))
    return cells


def _require_same_weights(job: Job, ours: Result, theirs: Result) -> None:
    """To within a few roundings a round. One round moves a typical weight thousands of those."""
    rounding = np.finfo(np.float32).eps * abs(theirs.weights).max()
    np.testing.assert_allclose(ours.weights, theirs.weights, 0, 4 * job.rounds * rounding)
