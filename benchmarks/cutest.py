"""The small CUTEst problems of S2MPJ, and the losses that a solver finds on each.

Gratton and Toint 2024, "S2MPJ and CUTEst optimization problems for Matlab, Python and Julia".
"""

import csv
from contextlib import suppress
from pathlib import Path

import numpy as np
from optiprofiler.problem_libs.s2mpj import s2mpj_tools
from scipy.optimize import Bounds, minimize

from gradwire.protocol.layout import Array
from gradwire_service.optim.solvers.quasi_newton import QuasiNewton
from tests.solvers.driver import run

MOST_PARAMETERS, MOST_TERMS, MOST_EVALUATIONS = 12, 500, 500
_NO_BOUND = 1e20


class OutOfEvaluations(Exception):
    pass


class Problem:
    def __init__(self, name: str) -> None:
        # The public loader would compute the loss twice, and S2MPJ is slow.
        native = self._native = getattr(s2mpj_tools._import_native_problem(name), name)()
        sides = (np.ravel(side).astype(float) for side in (native.xlower, native.xupper))
        self.low, self.high = (
            np.where(abs(s) < _NO_BOUND, s, np.copysign(np.inf, s)) for s in sides
        )
        self.start = np.clip(native.x0.ravel(), self.low, self.high)
        self.name = name
        self.is_bounded = bool(np.isfinite([self.low, self.high]).any())
        elements = (group for group in getattr(native, "grelt", []) if group is not None)
        self.terms = len(getattr(native, "objgrps", [])) + sum(map(len, elements))

    @np.errstate(all="ignore")
    def evaluate(self, point: Array) -> tuple[float, Array]:
        try:
            loss, gradient = self._native.fgx(point.copy())
        except ArithmeticError:
            return np.nan, np.full(len(point), np.nan)
        return loss, gradient.ravel()


def small_problems() -> list[Problem]:
    """Those with a loss and no constraints but bounds, in alphabetical order."""
    index = Path(s2mpj_tools.__file__).with_name("probinfo_python.csv")
    names = [
        row["problem_name"]
        for row in csv.DictReader(index.read_text().splitlines())
        if row["ptype"] in ("u", "b") and row["isfeasibility"] == "0"
        if int(row["dim"]) <= MOST_PARAMETERS
    ]
    return [problem for problem in map(Problem, sorted(names)) if problem.terms <= MOST_TERMS]


def losses_of_lbfgs(problem: Problem) -> list[float]:
    box = problem.low, problem.high
    return run(
        QuasiNewton(), problem.evaluate, problem.start, box, max_steps=MOST_EVALUATIONS
    ).losses


def losses_of_scipy(problem: Problem) -> list[float]:
    losses = []

    def evaluate(point: Array) -> tuple[float, Array]:
        if len(losses) == MOST_EVALUATIONS:  # SciPy's own limit lets a line search finish.
            raise OutOfEvaluations
        loss, gradient = problem.evaluate(point)
        losses.append(loss if np.isfinite(loss) else np.inf)
        return loss, gradient

    bounds, options = Bounds(problem.low, problem.high), {"ftol": 0, "gtol": 0}
    with suppress(OutOfEvaluations):
        minimize(
            evaluate, problem.start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
    return losses
