"""The evaluations that `lbfgs` and SciPy's L-BFGS-B take to reach the minima of CUTEst."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks import chart, cutest
from benchmarks.tables import Cell, Rows

_SHARE_LEFT = 1e-10


class Result(NamedTuple):
    """Evaluations, or infinity where the problem was not solved."""

    ours: float
    scipys: float
    is_bounded: bool


def evaluations_to_solve(*runs: Sequence[float]) -> list[float]:
    """A run has solved its problem once it is close to the lowest loss that any run found."""
    lowest = min(map(min, runs))
    goal = lowest + _SHARE_LEFT * (runs[0][0] - lowest)
    return [next((n for n, loss in enumerate(run, 1) if loss <= goal), np.inf) for run in runs]


@cache
def _halves() -> tuple[list[Result], list[Result]]:
    """The half that `lbfgs` was tuned on, and the half that was held out."""
    results = []
    for problem in cutest.small_problems():
        runs = cutest.losses_of_lbfgs(problem), cutest.losses_of_scipy(problem)
        results.append(Result(*evaluations_to_solve(*runs), problem.is_bounded))
    return results[0::2], results[1::2]


def _row(name: str, results: list[Result]) -> list[Cell]:
    counts = np.array([(each.ours, each.scipys) for each in results])
    is_solved = np.isfinite(counts)
    ours, scipys = counts[is_solved.all(axis=1)].T
    tallies = len(results), *is_solved.sum(axis=0), len(ours)
    return [name, *map(str, tallies), f"{np.exp(np.log(ours / scipys).mean()):.2f}"]


def against_scipy() -> Rows:
    tuning, held_out = _halves()
    return [
        ["", "Problems", "`lbfgs` solves", "SciPy solves", "Both solve", "Ratio of evaluations"],
        _row("**Held-out half**", held_out),
        _row("Its unconstrained problems", [each for each in held_out if not each.is_bounded]),
        _row("Its bounded problems", [each for each in held_out if each.is_bounded]),
        _row("Tuning half", tuning),
    ]


def draw_profile(_: list[list[str]]) -> None:
    _, held_out = _halves()
    counts = {
        "Gradwire's lbfgs": [each.ours for each in held_out],
        "SciPy's L-BFGS-B": [each.scipys for each in held_out],
    }
    chart.draw_profile(counts, f"{len(held_out)} held-out CUTEst problems", "cutest.png")
