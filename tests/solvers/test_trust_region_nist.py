"""`newton` on those of NIST's regressions that are quick to evaluate."""

import numpy as np
import pytest

from benchmarks.nist import NAMES, Regression
from benchmarks.tables.regressions import evaluations_to_fit


def test_the_residuals_give_the_packages_own_loss_and_gradient():
    for name in NAMES:
        problem = Regression(name)
        loss, gradient = problem.source.fgx(problem.start[:, None])
        ours = problem.gauss_newton(problem.start)
        np.testing.assert_allclose([ours[0], *ours[1]], [loss, *gradient.ravel()], rtol=1e-9)


@pytest.mark.parametrize(
    "name", ["BOXBOD", "ECKERLE4", "LANCZOS3", "MGH09", "MISRA1A", "RAT43", "THURBER"]
)
def test_it_fits_as_closely_as_least_squares(name):
    [[newton, *scipy]] = evaluations_to_fit(name, scattered_starts=0)
    assert newton <= 200
    assert min(scipy) < np.inf
