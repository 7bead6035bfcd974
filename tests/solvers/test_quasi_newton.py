"""`lbfgs` finds the minima that SciPy finds, in fewer evaluations."""

import numpy as np
import pytest
from scipy.optimize import Bounds, minimize

from gradwire_service.optim.solvers import endings
from gradwire_service.optim.solvers.directions import MOST_FOR_MATRIX
from gradwire_service.optim.solvers.quasi_newton import QuasiNewton
from tests.solvers.driver import run
from tests.solvers.losses import DECAY_BOX, bowl, in_units, rosenbrock, two_decays

LBFGS = QuasiNewton()
both_dtypes = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def losses_of_scipy(loss, start, box=(-np.inf, np.inf)):
    losses = []

    def recorded(x):
        losses.append(loss(x)[0])
        return loss(x)

    options = {"ftol": 0, "gtol": 0}
    minimize(recorded, start, jac=True, method="L-BFGS-B", bounds=Bounds(*box), options=options)
    return losses


@both_dtypes
def test_rosenbrock_ends_by_itself(dtype):
    found = run(LBFGS, rosenbrock, [-1.2, 1], dtype=dtype)
    assert found.ending == endings.AT_PRECISION
    np.testing.assert_allclose(found.best, 1, rtol=100 * np.finfo(dtype).eps)
    assert len(found.losses) <= 55


def test_rosenbrock_takes_no_more_than_scipy_with_its_tolerances():
    scipys = minimize(rosenbrock, [-1.2, 1], jac=True, method="L-BFGS-B")
    found = run(LBFGS, rosenbrock, [-1.2, 1], gtol=1e-5, ftol=2.2e-9)
    assert found.ending.converged
    assert min(found.losses) < 1e-10
    assert len(found.losses) <= scipys.nfev


@pytest.mark.parametrize("start", [[1, 0.1, 0.5, 1], [5, 1, 0.2, 5], [3, 0.01, 0.5, 10]])
def test_a_bounded_fit_takes_no_more_than_scipy(start):
    found = run(LBFGS, two_decays, start, DECAY_BOX)
    scipys = losses_of_scipy(two_decays, start, DECAY_BOX)
    goal = min(scipys) + 1e-10 * (scipys[0] - min(scipys))
    assert found.ending == endings.AT_PRECISION
    assert min(found.losses) <= goal
    assert np.argmax(np.array(found.losses) <= goal) <= np.argmax(np.array(scipys) <= goal)


def test_a_fit_in_float32_arithmetic():
    start = [1, 0.1, 0.5, 1]
    found = run(LBFGS, two_decays, start, DECAY_BOX, dtype=np.float32)
    least = min(losses_of_scipy(two_decays, start, DECAY_BOX))
    assert found.ending == endings.AT_PRECISION
    assert min(found.losses) == pytest.approx(least, rel=1e-4)


def test_a_float32_loss_in_a_float64_session_ends_promptly():
    loss, centre = bowl(8, 100, least=5)
    found = run(LBFGS, lambda x: (np.float32(loss(x)[0]), loss(x)[1]), np.zeros(8), max_steps=60)
    assert found.ending == endings.AT_PRECISION
    np.testing.assert_allclose(found.best, centre, atol=1e-2)


@pytest.mark.parametrize("size", [1, 6, MOST_FOR_MATRIX + 22])
def test_a_minimum_on_many_bounds_meets_gtol(size):
    loss, _ = bowl(size, 100)
    box = np.full(size, -0.25), np.full(size, 0.25)
    found = run(LBFGS, loss, np.zeros(size), box, gtol=1e-5)
    assert found.ending == endings.within_gtol(1e-5)
    assert (abs(found.best) == 0.25).any()
    assert min(found.losses) == pytest.approx(min(losses_of_scipy(loss, np.zeros(size), box)))


def test_a_fixed_parameter_stays():
    found = run(LBFGS, rosenbrock, [0.5, 3], ([0.5, -9], [0.5, 9]))
    assert found.ending == endings.AT_PRECISION
    np.testing.assert_allclose(found.best, [0.5, 0.25], rtol=1e-7)


@both_dtypes
def test_units_that_differ_by_a_million(dtype):
    loss, centre = bowl(10, 100, least=1)
    units = np.geomspace(1e-3, 1e3, 10)
    found = run(LBFGS, in_units(loss, units), np.zeros(10), dtype=dtype, max_steps=150)
    assert found.ending == endings.AT_PRECISION
    np.testing.assert_allclose(found.best * units, centre, atol=30 * np.finfo(dtype).eps ** 0.5)


def test_units_that_differ_by_a_million_with_a_short_memory():
    loss, centre = bowl(150, 10)
    units = np.geomspace(1e-3, 1e3, 150)
    found = run(QuasiNewton(10), in_units(loss, units), np.zeros(150), ftol=1e-12)
    assert found.ending == endings.within_ftol(1e-12)
    np.testing.assert_allclose(found.best * units, centre, atol=1e-4)


@pytest.mark.parametrize("size", [1e-20, 1e20])
@both_dtypes
def test_the_size_of_the_loss_does_not_matter(size, dtype):
    found = run(LBFGS, lambda x: [size * each for each in rosenbrock(x)], [-1.2, 1], dtype=dtype)
    assert found.ending == endings.AT_PRECISION
    np.testing.assert_allclose(found.best, 1, rtol=1e-4)


@pytest.mark.parametrize("too_far", [np.nan, np.inf, -np.inf])
def test_it_backs_off_where_the_loss_is_not_finite(too_far):
    def loss(x):
        return (x - np.log(x)).sum() if (x > 0).all() else too_far, 1 - 1 / x

    found = run(LBFGS, loss, [50, 1e-3])
    assert np.inf in found.losses
    assert found.ending == endings.AT_PRECISION
    np.testing.assert_allclose(found.best, 1, rtol=1e-6)


def test_a_step_that_is_too_short_is_lengthened():
    found = run(LBFGS, lambda x: ((x[0] - 1e6) ** 2, 2 * (x - 1e6)), [0], max_steps=15)
    assert found.ending == endings.AT_PRECISION
    assert found.best == pytest.approx(1e6)


def test_it_leaves_a_saddle_that_the_gradient_leads_to():
    def loss(x):
        return x[0] ** 2 + (x[1] ** 2 - 1) ** 2, [2 * x[0], 4 * x[1] * (x[1] ** 2 - 1)]

    found = run(LBFGS, loss, [1, 0])
    assert found.ending == endings.AT_PRECISION
    assert min(found.losses) < 1e-20


def test_a_long_memory_helps_an_ill_conditioned_loss():
    loss, _ = bowl(30, 1e4)
    long, short = (run(QuasiNewton(pairs), loss, np.zeros(30), gtol=1e-4) for pairs in (None, 5))
    assert long.ending == endings.within_gtol(1e-4)
    assert 2 * len(long.losses) < len(short.losses)
