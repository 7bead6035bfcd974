import numpy as np
import pytest
from scipy.optimize import lsq_linear

from gradwire_service.optim.solvers.box_quadratic import minimize_in_box


def random_problem(seed, size, condition):
    """Its bounds are a mix of finite, infinite, zero and equal ones."""
    rng = np.random.default_rng(seed)
    axes = np.linalg.qr(rng.normal(size=(size, size)))[0]
    matrix = (axes * np.geomspace(1, 1 / condition, size)) @ axes.T
    matrix = (matrix + matrix.T) / 2
    gradient = matrix @ rng.normal(size=size) * 3 if seed % 2 else rng.normal(size=size) / 10
    low, high = (
        sign * rng.choice([0, 1, np.inf], size, p=[0.2, 0.6, 0.2]) * rng.uniform(0.1, 2, size)
        for sign in (-1, 1)
    )
    return matrix, gradient, low, high


def assert_is_minimum(step, matrix, gradient, low, high):
    assert ((low <= step) & (step <= high)).all()
    slopes = gradient + matrix @ step
    blocked = np.where(slopes > 0, step == low, step == high)
    assert (abs(slopes) <= 1e-11 * (abs(gradient) + abs(matrix) @ abs(step)))[~blocked].all()


@pytest.fixture
def solves(monkeypatch):
    calls, solve = [], np.linalg.solve
    monkeypatch.setattr(np.linalg, "solve", lambda *system: calls.append(1) or solve(*system))
    return calls


@pytest.mark.parametrize("condition", [1, 1e3, 1e10])
def test_no_free_entry_has_a_slope(condition):
    for seed in range(100):
        problem = random_problem(seed, 1 + seed % 30, condition)
        assert_is_minimum(minimize_in_box(*problem), *problem)


def test_it_agrees_with_scipy():
    for seed in range(20):
        matrix, gradient, low, high = random_problem(seed, 12, 1e4)
        high = np.where(low == high, 1, high)  # SciPy refuses equal bounds.
        root = np.linalg.cholesky(matrix)
        fit = lsq_linear(root.T, -np.linalg.solve(root, gradient), (low, high), "bvls", tol=1e-14)
        np.testing.assert_allclose(minimize_in_box(matrix, gradient, low, high), fit.x, atol=1e-8)


def test_the_units_of_the_parameters_do_not_matter():
    for seed in range(40):
        matrix, gradient, low, high = random_problem(seed, 15, 1e5)
        units = 10 ** np.random.default_rng(seed).uniform(-30, 30, 15)
        scaled = matrix * np.outer(units, units), gradient * units, low / units, high / units
        expected = minimize_in_box(matrix, gradient, low, high)
        np.testing.assert_allclose(minimize_in_box(*scaled) * units, expected, atol=1e-7)


def test_a_minimum_that_just_touches_its_bounds():
    for seed in range(40):
        matrix, _, low, high = random_problem(seed, 20, 1e6)
        lowest = np.clip(np.random.default_rng(seed).normal(size=20), low, high)
        step = minimize_in_box(matrix, -matrix @ lowest, low, high)
        np.testing.assert_allclose(step, lowest, atol=1e-8)


def test_one_solve_is_enough_when_no_bound_is_met(solves):
    matrix, gradient, *_ = random_problem(1, 50, 1e3)
    step = minimize_in_box(matrix, gradient, np.full(50, -1e3), np.full(50, np.inf))
    np.testing.assert_allclose(matrix @ step, -gradient, atol=1e-12)
    assert len(solves) == 1


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(("condition", "most_solves"), [(1e2, 10), (1e5, 25)])
def test_hundreds_of_bounds_take_few_solves(solves, seed, condition, most_solves):
    matrix, gradient, low, high = problem = random_problem(seed, 400, condition)
    step = minimize_in_box(matrix, gradient, low, high)
    assert_is_minimum(step, *problem)
    assert np.count_nonzero((step == low) | (step == high)) > 150
    assert len(solves) <= most_solves
