import numpy as np
import pytest
from scipy.optimize import Bounds, rosen, rosen_der, rosen_hess

import gradwire
from gradwire import minimize


def bowl(x, center):
    curvature = np.array([1.0, 100.0])
    return curvature @ (x - center) ** 2 / 2, curvature * (x - center)


def test_converges_with_no_settings_and_deletes_its_session(proxy):
    x0 = np.zeros(2)
    result = minimize(bowl, x0, ([3, -40],), maxiter=500, url=proxy.url)
    assert result.success and result.x == pytest.approx([3, -40], abs=1e-5)
    assert (result.fun, result.nit) == (bowl(result.x, [3, -40])[0], result.nfev - 1)
    assert result.nfev == proxy.count("/step")
    assert not x0.any() and proxy.requests[-1].startswith("DELETE")


def test_a_hessian_means_newton(client):
    result = minimize(lambda x: (rosen(x), rosen_der(x), rosen_hess(x)), [-1.2, 1], client=client)
    assert result.nit < 30 and result.x == pytest.approx([1, 1], abs=1e-4)


def test_trees_and_the_callback(client):
    seen = []

    def watch(result):
        seen.append(result.x)
        if result.nit == 2:
            raise StopIteration

    result = minimize(
        lambda x: (x["a"] ** 2 / 2, {"a": x["a"], "b": None}),
        {"a": 8, "b": [1, 2]},
        optimizer={"name": "sgd", "lr": 0.5},
        callback=watch,
        client=client,
    )
    assert ([x["a"] for x in seen], result.x["b"].tolist(), result.success) == (
        [8, 4, 2],
        [1, 2],
        False,
    )


@pytest.mark.parametrize(
    ("options", "success", "message"),
    [
        ({"maxiter": 1, "optimizer": "rprop"}, False, "maxiter=1"),
        ({"gtol": 0, "ftol": 1e-3, "optimizer": "rprop"}, True, "ftol"),
        ({"optimizer": {"name": "sgd", "lr": 1e30}}, False, "diverged"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_says_why_it_stopped(client, options, success, message):
    result = minimize(bowl, [0, 0], ([1, 1],), client=client, **options)
    assert result.success is success and message in result.message


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"accumulate": 5},
        {"wire": "bfloat16"},
        {"optimizer": {"name": "rprop", "lr": 200, "step_sizes": [1e-9, 200]}},
    ],
)
def test_a_step_that_stands_still_or_crosses_the_valley_is_not_convergence(client, settings):
    result = minimize(bowl, [0, 0], ([100, 100],), gtol=0, ftol=1e-12, client=client, **settings)
    assert result.success and result.x == pytest.approx([100, 100], abs=1e-4)


def test_an_error_still_deletes_the_session(proxied, proxy):
    with pytest.raises(gradwire.Invalid, match="shape"):
        minimize(lambda x: (1, np.ones(3)), [0, 0], client=proxied)
    assert proxy.requests[-1].startswith("DELETE")


def test_the_result_is_a_point_that_was_evaluated(client):
    heavy = {"name": "momentum", "lr": 1, "momentum": 0.9}  # It passes the minimum at full speed.
    result = minimize(lambda x: (x @ x / 2, x), [1], optimizer=heavy, client=client)
    assert (result.success, result.nit, result.x.tolist(), result.fun) == (True, 1, [0], 0)


def test_an_integer_array_is_left_alone_unless_it_has_a_gradient(client):
    def picked(x):
        error = x["w"] - np.float32([5, 6, 7])[x["pick"]]
        return error @ error / 2, {"w": error}

    def both(x):
        return x["w"] @ x["w"] + x["pick"] @ x["pick"], {name: 2 * x[name] for name in x}

    x0 = {"w": np.zeros(2, np.float32), "pick": np.array([2, 0])}
    x = minimize(picked, x0, optimizer={"name": "sgd", "lr": 1}, client=client).x
    assert repr(x) == repr({"w": np.float32([7, 5]), "pick": x0["pick"]})
    x = minimize(both, x0, optimizer={"name": "sgd", "lr": 0.5}, client=client).x
    assert repr(x) == repr({"w": np.zeros(2), "pick": np.zeros(2)})


def test_args_that_are_no_tuple_are_one_argument(client):
    assert minimize(bowl, [0, 0], [1, 2], client=client).x == pytest.approx([1, 2], abs=1e-5)


@pytest.mark.parametrize("fun", [lambda x: x @ x, lambda x: 2 * x, lambda x: (x @ x, None)])
def test_a_function_without_a_gradient_is_told_so(client, fun):
    with pytest.raises(gradwire.Invalid, match=r"must return \(loss, gradient\)"):
        minimize(fun, [1, 1], client=client)


def recording(fun, points):
    def record(x, *args):
        points.append(np.copy(x))
        return fun(x, *args)

    return record


@pytest.mark.parametrize(
    "bounds",
    [
        [(None, 0.5), (0, None)],
        ((-np.inf, 0.5), (0, np.inf)),
        np.array([[-np.inf, 0.5], [0, np.inf]]),
        Bounds([-np.inf, 0], [0.5, np.inf]),
        (np.array([-np.inf, 0]), np.array([0.5, np.inf])),
        {"w": ([None, 0], [0.5, None])},
    ],
)
def test_bounds_clip_the_start_and_hold_at_every_point(client, bounds):
    points = []
    fun = recording(lambda x: (rosen(x), rosen_der(x)), points)
    result = minimize(fun, [2, -1], bounds=bounds, client=client)
    assert result.success and result.x == pytest.approx([0.5, 0.25])
    assert points[0].tolist() == [0.5, 0] and all(x[0] <= 0.5 and x[1] >= 0 for x in points)


@pytest.mark.parametrize(
    "bounds", [{"fit": {"k": (0.1, None)}, "p*": (0, 1)}, [(0.1, None), (0.1, None), (0, 1)]]
)
def test_bounds_for_a_tree_in_float32(client, bounds):
    def fun(x):
        k, p = x["fit"]["k"], x["p"]
        assert float(k.min()) >= 0.1 and k.dtype == np.float32
        return k @ k + (p - 2) ** 2, {"fit": {"k": 2 * k}, "p": 2 * (p - 2)}

    x0 = {"fit": {"k": np.float32([-1, 3])}, "p": np.float32(0.5)}
    result = minimize(fun, x0, bounds=bounds, client=client)
    assert result.success and [*result.x["fit"]["k"], result.x["p"]] == pytest.approx([0.1, 0.1, 1])


@pytest.mark.parametrize(
    ("bounds", "words"),
    [
        ([(0, 1)] * 4, "4 entries, for 3"),
        ([(0, 1)] * 2, "does not fit"),
        ((1, 0), "above the high side"),
        ({"v": (0, 1)}, "matches no tensor"),
        (5, "cannot be 5"),
    ],
)
def test_bounds_that_do_not_fit_are_named(client, bounds, words):
    with pytest.raises(gradwire.Invalid, match=words):
        minimize(lambda x: (x @ x, 2 * x), [1, 1, 1], bounds=bounds, client=client)


@pytest.mark.parametrize("has_hessian", [False, True])
def test_a_fit_of_two_decay_rates_a_probability_and_an_amplitude(client, has_hessian):
    times, truth, points = np.linspace(0, 10, 60), [1.5, 0.2, 0.3, 5], []

    def curve_and_slopes(fast, slow, share, height):
        first, second = np.exp(-fast * times), np.exp(-slow * times)
        mix = share * first + (1 - share) * second
        by_rates = -height * times * [share * first, (1 - share) * second]
        return height * mix, np.array([*by_rates, height * (first - second), mix])

    def fun(x):
        curve, slopes = curve_and_slopes(*x)
        errors = curve - curve_and_slopes(*truth)[0]
        return errors @ errors / 2, slopes @ errors, slopes @ slopes.T if has_hessian else None

    bounds = [(0, None), (0, None), (0, 1), (0, None)]
    result = minimize(recording(fun, points), [1, 0.1, 0.5, 1], bounds=bounds, client=client)
    assert result.success and result.fun < 1e-8 and result.nfev < 200
    assert sorted(result.x[:2]) == pytest.approx([0.2, 1.5], rel=1e-3)
    assert np.min(points) >= 0 and np.max(points, axis=0)[2] <= 1


def test_it_backs_away_from_where_the_loss_is_not_defined(client):
    def fun(x):
        return (x[0] - 0.01 * np.log(x[0]), 1 - 0.01 / x) if x[0] > 0 else (np.nan, None)

    result = minimize(fun, [0.5], client=client)
    assert result.success and result.x == pytest.approx([0.01], rel=1e-4)


@pytest.mark.parametrize("maxiter", range(6))
def test_a_run_that_is_cut_short_gives_its_best_point_and_that_points_gradient(client, maxiter):
    memory, points = np.zeros(2), []

    def fun(x):
        memory[:] = rosen_der(x)
        return rosen(x), memory

    result = minimize(recording(fun, points), [-1.2, 1], maxiter=maxiter, client=client)
    assert (result.success, result.status, result.nfev) == (False, 1, maxiter + 1)
    assert result.fun == rosen(result.x) == min(map(rosen, points))
    assert result.jac.tolist() == rosen_der(result.x).tolist()


def test_a_wrong_gradient_is_no_success(client):
    result = minimize(lambda x: (x @ x, -2 * x), [1, 2], client=client)
    assert not result.success and "gradient" in result.message
    assert result.x == pytest.approx([1, 2]) and result.fun <= 5


@pytest.mark.parametrize(
    "settings",
    [
        {"clip": {"norm": 1}},
        {"schedule": {"name": "exponential", "steps": 1000}},
        {"workers": {"mode": "async"}, "worker": "a"},
    ],
)
def test_settings_that_rule_out_lbfgs_still_work(client, settings):
    result = minimize(bowl, [0, 0], ([1, 3],), bounds=(None, 2), client=client, **settings)
    assert result.success and result.x == pytest.approx([1, 2], abs=1e-5)
    with pytest.raises(gradwire.Invalid, match="lbfgs cannot be used with"):
        minimize(bowl, [0, 0], ([1, 3],), optimizer="lbfgs", client=client, **settings)


def test_maximize_and_weight_decay_decide_which_point_is_best(client):
    def hill(x):
        return -((x - 3) @ (x - 3)) / 2, 3 - x

    rule = {"name": "lbfgs", "maximize": True, "weight_decay": 0.5}
    result = minimize(hill, [3.5], optimizer=rule, client=client)
    assert result.success and result.x == pytest.approx([2]) and result.fun == hill(result.x)[0]
