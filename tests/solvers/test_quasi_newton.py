"""`lbfgs` finds the minima that SciPy finds."""

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

from gradwire_service.optim.solvers import endings
from gradwire_service.optim.solvers.quasi_newton import QuasiNewton
from tests.solvers.driver import run


def rosenbrock(x):
    return rosen(x), rosen_der(x)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_rosenbrock(dtype):
    found = run(QuasiNewton(None), rosenbrock, [-1.2, 1], dtype=dtype)
    assert found.ending == endings.AT_PRECISION
    np.testing.assert_allclose(found.best, 1, rtol=1e-4)


def test_a_minimum_on_a_bound():
    found = run(QuasiNewton(None), rosenbrock, [-1.2, 1], ([-2, -2], [0.5, 2]), gtol=1e-8)
    assert found.ending == endings.within_gtol(1e-8)
    np.testing.assert_allclose(found.best, [0.5, 0.25])


def test_a_flipped_gradient_is_blamed():
    found = run(QuasiNewton(None), lambda x: (rosen(x), -rosen_der(x)), [-1.2, 1])
    assert found.ending == endings.WRONG_GRADIENT


def test_a_noisy_loss_is_blamed():
    noise = np.random.default_rng(0).normal
    found = run(QuasiNewton(None), lambda x: (rosen(x) + noise(0, 1e-3), rosen_der(x)), [-1.2, 1])
    assert found.ending == endings.NOISY_LOSS


def test_a_loss_without_a_minimum():
    found = run(QuasiNewton(None), lambda x: (x.sum(), np.ones(2)), [0, 0])
    assert found.ending == endings.UNBOUNDED
