"""`gradwire.minimize` as the `method` of `scipy.optimize.minimize`."""

import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.optimize import Bounds, rosen, rosen_der, rosen_hess

import gradwire

X0 = [-1.2, 1, 0.5]


@pytest.fixture
def solve(client):
    def solve(fun=rosen, x0=X0, options=None, **arguments):
        options = {"client": client, **(options or {})}
        return optimize.minimize(fun, x0, method=gradwire.minimize, options=options, **arguments)

    return solve


@pytest.mark.parametrize(
    "arguments",
    [
        {"jac": rosen_der},
        {"fun": lambda x: (rosen(x), rosen_der(x)), "jac": True},
        {"jac": rosen_der, "hess": rosen_hess},
        {"jac": rosen_der, "hess": lambda x: sparse.csr_array(rosen_hess(x))},
        {"jac": rosen_der, "hess": optimize.BFGS()},
        {"jac": rosen_der, "options": {"maxcor": 5, "maxfun": 1e4, "maxls": 20, "iprint": -1}},
        {},
    ],
)
@pytest.mark.parametrize("bounds", [None, Bounds(-2, 0.8)])
def test_finds_what_scipy_finds(solve, arguments, bounds):
    theirs = optimize.minimize(rosen, X0, jac=rosen_der, bounds=bounds, tol=1e-14)
    ours = solve(bounds=bounds, **arguments)
    assert isinstance(ours, optimize.OptimizeResult) and (ours.success, ours["status"]) == (True, 0)
    assert ours.x == pytest.approx(theirs.x, abs=1e-4) and ours.fun == rosen(ours.x)
    assert ours.jac == pytest.approx(rosen_der(ours.x), abs=1e-6)


def test_args_reach_every_function_and_tol_is_gtol(solve):
    functions = {
        "fun": lambda x, c: ((x - c) ** 4).sum(),
        "jac": lambda x, c: 4 * (x - c) ** 3,
        "hess": lambda x, c: np.diag(12 * (x - c) ** 2),
    }
    loose, tight = (solve(args=(2,), tol=tol, **functions) for tol in (1e-2, 1e-9))
    assert abs(tight.jac).max() <= 1e-9 < abs(loose.jac).max() <= 1e-2


def test_finite_differences_stay_inside_the_bounds_and_are_counted(solve):
    low, high, points = np.array([0, 0.3, 1]), np.array([0.5, 0.3, 1 + 1e-7]), []

    def fun(x):
        points.append(x)
        return ((x - 2) ** 2).sum()

    result = solve(fun, bounds=list(zip(low, high, strict=True)))
    assert result.success and result.x.tolist() == high.tolist()
    assert result.jac == pytest.approx([-3, 0, -2], abs=1e-5)
    assert result.nfev == len(points) and ((low <= points) & (points <= high)).all()


def test_both_forms_of_callback_see_each_better_point(solve):
    points, results = [], []

    def stop_at_the_third(intermediate_result):
        results.append(intermediate_result)
        if len(results) == 3:
            raise StopIteration

    solve(jac=rosen_der, callback=points.append)
    assert (np.diff([rosen(x) for x in [X0, *points]]) < 0).all()
    stopped = solve(jac=rosen_der, callback=stop_at_the_third)
    assert [each.fun for each in results] == [rosen(x) for x in points[:3]]
    assert (stopped.success, stopped.status, stopped.fun) == (False, 99, results[-1].fun)


def test_maxfun_and_disp(solve, capsys):
    assert solve(jac=rosen_der, options={"maxfun": 4, "disp": True}).nfev == 4
    assert "after 4 evaluations" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"constraints": {"type": "eq", "fun": np.sum}}, "no constraints"),
        ({"constraints": optimize.LinearConstraint(np.ones(3), 0, 1)}, "no constraints"),
        ({"options": {"xatol": 1}}, "xatol"),
        ({"fun": rosen_der}, "one number"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(solve, arguments, words):
    with pytest.raises(gradwire.Invalid, match=words):
        solve(**arguments)


def test_it_can_be_the_local_method_of_basinhopping(client):
    local = {"method": gradwire.minimize, "jac": rosen_der, "options": {"client": client}}
    found = optimize.basinhopping(rosen, [0, 0], niter=2, minimizer_kwargs=local, rng=0)
    assert found.x == pytest.approx([1, 1], abs=1e-4)
