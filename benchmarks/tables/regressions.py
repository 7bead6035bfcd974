"""`newton` with Gauss-Newton Hessians against SciPy's `least_squares`, on NIST's regressions."""

from functools import partial
from statistics import geometric_mean

import numpy as np
from scipy.optimize import least_squares

from benchmarks.nist import NAMES, Regression
from benchmarks.tables import Rows
from gradwire_service.optim.solvers.trust_region import TrustRegion
from tests.solvers import driver

_MOST_EVALUATIONS = 2000
_FEW_EVALUATIONS = 200
_SCATTERED_STARTS = 8
_SCATTER = 0.25
_RELATIVE_GAP = 1e-6
_ROUNDING = 1e-24  # The data of LANCZOS1 have no error, so its least sum is only rounding.


def _newton(problem: Regression, start: np.ndarray) -> list[float]:
    return driver.run(
        TrustRegion(), problem.gauss_newton, start, max_steps=_MOST_EVALUATIONS
    ).losses


@np.errstate(all="ignore")
def _scipy(method: str, problem: Regression, start: np.ndarray) -> list[float]:
    sums, jacobians = [], {}

    def residuals(point: np.ndarray) -> np.ndarray:
        values, jacobians[point.tobytes()] = problem.residuals(point)
        sums.append(np.nan_to_num(values @ values, nan=np.inf, posinf=np.inf))
        return values

    limits = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15) | {"max_nfev": _MOST_EVALUATIONS}
    least_squares(
        residuals, start, lambda point: jacobians[point.tobytes()], method=method, **limits
    )
    return sums


_SOLVERS = {
    "`newton`": _newton,
    "`least_squares`, `trf`": partial(_scipy, "trf"),
    "`least_squares`, `lm`": partial(_scipy, "lm"),
}


def evaluations_to_fit(name: str, scattered_starts: int) -> np.ndarray:
    """By start and by solver, or infinity for no fit. The first start is the package's."""
    problem = Regression(name)
    shape = scattered_starts, len(problem.start)
    factors = np.random.default_rng(list(name.encode())).lognormal(0, _SCATTER, shape)
    starts = [problem.start, *problem.start * factors]
    runs = [[solve(problem, start) for solve in _SOLVERS.values()] for start in starts]
    goal = min(min(sums) for row in runs for sums in row) * (1 + _RELATIVE_GAP) + _ROUNDING

    def count(sums: list[float]) -> float:
        return next((taken for taken, each in enumerate(sums, 1) if each <= goal), np.inf)

    return np.array([[count(sums) for sums in row] for row in runs])


def nist() -> Rows:
    counts = np.array([evaluations_to_fit(name, _SCATTERED_STARTS) for name in NAMES])
    rows: Rows = [["", *_SOLVERS]]
    for label, runs in ("the package's starts", counts[:, 0]), ("scattered starts", counts[:, 1:]):
        runs = runs.reshape(-1, len(_SOLVERS))
        for budget in _MOST_EVALUATIONS, _FEW_EVALUATIONS:
            fits = (f"{count} of {len(runs)}" for count in (runs <= budget).sum(axis=0))
            rows.append([f"Fits from {label}, in {budget:,} evaluations", *fits])
    shared = counts[np.isfinite(counts).all(axis=2)]
    label = f"Evaluations in the {len(shared)} runs that all three fit, geometric mean"
    return [*rows, [label, *map(geometric_mean, shared.T)]]
