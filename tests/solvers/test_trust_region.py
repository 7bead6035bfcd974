"""`newton`'s trust region, when the caller's loss and derivatives are right."""

import tracemalloc

import numpy as np
import pytest
from scipy.optimize import least_squares, minimize

from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Ending, Evaluation, Tolerances
from gradwire_service.optim.solvers import endings
from gradwire_service.optim.solvers.hessian_repair import MOST_SECANTS
from gradwire_service.optim.solvers.trust_region import TrustRegion
from tests.solvers.newton_problems import (
    DECAY,
    DECAY_TRUTH,
    PROBLEMS,
    ROSENBROCK,
    Problem,
    decay_residuals,
    quadratic,
)

each_problem = pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
each_dtype = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def test_rosenbrock_takes_as_few_evaluations_as_plain_newton():
    point, plain = np.array(ROSENBROCK.start), 1
    while (found := ROSENBROCK.fun(point))[0] > 1e-10:
        point, plain = point - np.linalg.solve(found[2], found[1]), plain + 1
    run = ROSENBROCK.solve()
    assert min(run.losses[:plain]) <= 1e-10
    assert len(run.losses) <= plain + 2
    assert run.ending == endings.AT_PRECISION


@pytest.mark.parametrize("size", [1, 8, 100])
def test_a_quadratic_takes_one_step(size):
    run = quadratic(size).solve()
    assert run.losses[1:] == [pytest.approx(1, abs=1e-12)]
    assert run.ending.converged


@each_problem
@each_dtype
def test_with_no_tolerance_it_ends_where_scipy_can_gain_no_more(problem, dtype):
    run = problem.solve(dtype=dtype)
    assert run.ending == endings.AT_PRECISION
    assert len(run.losses) <= 30
    bounds = problem.box and np.array(problem.box, dtype).T
    start = run.best.astype(float)
    polished = minimize(lambda x: problem.fun(x)[:2], start, jac=True, bounds=bounds, tol=1e-15)
    gap = 1e-12 if dtype == np.float64 else 1e-7
    assert min(run.losses) == pytest.approx(polished.fun, rel=gap, abs=gap)


@each_problem
def test_each_tolerance_is_met_and_named(problem):
    by_gradient, by_loss = problem.solve(gtol=1e-4), problem.solve(ftol=1e-6)
    assert by_gradient.ending == endings.within_gtol(1e-4)
    box = Box(*np.array(problem.box or [-np.inf, np.inf]))
    is_tie = by_gradient.losses[-1] == pytest.approx(min(by_gradient.losses), rel=1e-12)
    end = by_gradient.points[-1] if is_tie else by_gradient.best
    assert box.steepest(end, problem.fun(end)[1]) <= 1e-4
    assert by_loss.ending == endings.within_ftol(1e-6)
    assert min(by_loss.losses) == pytest.approx(min(problem.solve().losses), rel=1e-6, abs=1e-6)


def test_a_gtol_below_rounding_is_not_claimed():
    assert DECAY.solve(gtol=1e-30).ending == endings.AT_PRECISION


@each_problem
def test_units_that_differ_by_a_million_change_nothing(problem):
    plain, scaled = problem.solve(), problem.in_units(np.resize([1e3, 1e-3], len(problem.start)))
    run = scaled.solve()
    assert run.ending.converged
    assert min(run.losses) == pytest.approx(min(plain.losses), rel=1e-12, abs=1e-20)
    assert len(run.losses) <= len(plain.losses) + 3


def double_well(x):
    gradient = np.array([2 * x[0], 4 * x[1] * (x[1] ** 2 - 1)])
    return x[0] ** 2 + (x[1] ** 2 - 1) ** 2, gradient, np.diag([2, 12 * x[1] ** 2 - 4])


@pytest.mark.parametrize("start", [[0, 0], [1, 0], [1, 0.01]], ids=str)
@pytest.mark.parametrize("gtol", [None, 1e-8])
def test_it_leaves_a_saddle(start, gtol):
    run = Problem(double_well, start).solve(gtol=gtol)
    assert run.ending.converged
    np.testing.assert_allclose(abs(run.best), [0, 1], atol=1e-7)


def one_equation(x):
    row = np.array([1.0, 2, 0])
    return (row @ x - 1) ** 2 / 2, row * (row @ x - 1), np.outer(row, row)


def quartic(x):
    return np.sum(x**4), 4 * x**3, np.diag(12 * x**2)


def huber(x):
    slopes = np.clip(x, -1, 1)
    return slopes @ (x - slopes / 2), slopes, np.diag(1.0 * (abs(x) < 1))


@pytest.mark.parametrize("fun", [one_equation, quartic, huber])
def test_a_singular_hessian_converges(fun):
    run = Problem(fun, [100, -30, 5]).solve()
    assert run.ending.converged
    assert min(run.losses) < 1e-20
    assert abs(run.best).max() < 200


def dome(x):
    return -x @ x, -2 * x, -2 * np.eye(len(x))


def test_a_concave_loss_ends_in_a_corner_or_not_at_all():
    run = Problem(dome, [0.1, -0.1], ([-1, -2], [3, 1])).solve()
    assert run.ending.converged
    assert run.best.tolist() == [3, -2]
    assert Problem(dome, [0.1, -0.1]).solve().ending == endings.UNBOUNDED


def test_a_bound_moves_the_other_parameters_too():
    run = ROSENBROCK._replace(box=([-2, -2], [0.5, 2])).solve()
    assert run.best.tolist() == [0.5, pytest.approx(0.25)]


def test_equal_bounds_fix_a_parameter():
    run = ROSENBROCK._replace(box=([-1.2, -9], [-1.2, 9])).solve()
    assert run.best.tolist() == [-1.2, pytest.approx(1.44)]
    assert ROSENBROCK._replace(box=[ROSENBROCK.start] * 2).solve().ending.converged


def test_a_parameter_with_neither_slope_nor_curvature_is_never_moved():
    free = np.array([1, 1, 1, 0])
    frozen = DECAY.spoiled(gradient=lambda g: g * free, hessian=lambda h: h * np.outer(free, free))
    run = frozen.solve()
    assert run.ending.converged
    assert {point[3] for point in run.points} == {DECAY.start[3]}


@each_dtype
@pytest.mark.parametrize(
    "start", [[1, 0.5, 0.5, 500], [5, 0.01, 0.9, 10], [0.5, 0, 1, 5e3]], ids=str
)
def test_it_fits_two_decays_within_their_bounds(start, dtype):
    run = DECAY._replace(start=start).solve(dtype=dtype)
    assert run.ending.converged
    theirs = least_squares(decay_residuals, DECAY_TRUTH, bounds=DECAY.box, ftol=1e-14)
    assert min(run.losses) == pytest.approx(theirs.cost, rel=1e-7)


def test_it_backs_off_from_a_loss_that_is_not_finite():
    def logarithms(x):
        return np.sum(x - 1e-3 * np.log(x)), 1 - 1e-3 / x, np.diag(1e-3 / x**2)

    run = Problem(logarithms, [0.5, 0.2]).solve()
    assert np.inf in run.losses
    assert run.ending.converged
    np.testing.assert_allclose(run.best, 1e-3)


def test_a_wall_before_the_minimum_is_no_convergence():
    def walled(x):
        return (x[0] ** 2 if x[0] >= 1 else np.inf), 2 * x, np.array([[2.0]])

    run = Problem(walled, [3]).solve()
    assert run.ending == endings.NOT_FINITE
    assert run.best == pytest.approx(1)


@each_dtype
def test_no_finite_input_raises_or_leads_out_of_the_box(dtype):
    rng = np.random.default_rng(0)
    reach = np.log10(np.finfo(dtype).max) - 1

    def wild(*shape):
        powers = rng.uniform(-reach, reach, shape) * rng.choice([0, 0.05, 1])
        return rng.choice([-1, 0, 1, 1], shape) * 10**powers

    def fun(x):
        half = wild(3, 3)
        return wild(), wild(3), half + half.T

    for box in [None, ([-1, 0, -np.inf], [1, np.inf, 0])] * 40:
        run = Problem(fun, [0, 0, 0], box).solve(dtype=dtype, max_steps=12)
        assert np.array_equal(np.clip(run.points, *box or (-np.inf, np.inf)), run.points)


def memories(problem):
    """Those of a run's first steps."""
    point, memory = np.array(problem.start, float), {}
    box = Box(*np.array(problem.box)) if problem.box else Box.endless(len(point), float)
    for _ in range(12):
        found = Evaluation(point, *problem.fun(point))
        memory, point = TrustRegion().advance(memory, found, box, Tolerances())
        yield memory
        if isinstance(point, Ending):
            return


def test_it_stays_within_the_bytes_that_it_declares():
    size, solver = 300, TrustRegion()
    boxed = quadratic(size)._replace(box=([-2.0] * size, [2.0] * size))
    problem = boxed.spoiled(hessian=lambda hessian: np.diag(hessian.diagonal() - 150))
    tracemalloc.start()
    try:
        held = [sum(array.nbytes for array in each.values()) for each in memories(problem)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 8 * size**2 < max(held) <= solver.held_bytes(size, 8)
    callers_hessian = 8 * size**2
    assert peak <= solver.held_bytes(size, 8) + solver.working_bytes(size, 8) + callers_hessian


def test_a_memory_of_another_shape_does_not_fit():
    memory, solver = next(memories(ROSENBROCK)), TrustRegion()
    assert solver.fits(memory, 2)
    assert not solver.fits(memory, 3)
    for name, array in memory.items():
        assert not solver.fits(memory | {name: array[1:]}, 2)
        assert not solver.fits({key: memory[key] for key in memory.keys() - {name}}, 2)
    for length in 3, 4 * (MOST_SECANTS + 1):
        assert not solver.fits(memory | {"secants": np.ones(length)}, 2)
