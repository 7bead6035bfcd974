import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der, rosen_hess

import gradwire
from gradwire import minimize


def bowl(x, center):
    curvature = np.array([1.0, 100.0])
    return curvature @ (x - center) ** 2 / 2, curvature * (x - center)


def test_converges_with_no_settings_and_deletes_its_session(proxy):
    x0 = np.zeros(2)
    result = minimize(bowl, x0, ([3, -40],), maxiter=500, url=proxy.url)
    assert result.success and result.x == pytest.approx([3, -40], abs=1e-5)
    assert (result.fun, result.nit) == (bowl(result.x, [3, -40])[0], proxy.count("/step"))
    assert not x0.any() and proxy.requests[-1].startswith("DELETE")


def test_a_hessian_means_newton(client):
    result = minimize(lambda x: (rosen(x), rosen_der(x), rosen_hess(x)), [-1.2, 1], client=client)
    assert result.nit < 10 and result.x == pytest.approx([1, 1], abs=1e-4)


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
        ({"maxiter": 3}, False, "maxiter=3"),
        ({"gtol": 0, "ftol": 1e-3}, True, "ftol"),
        ({"optimizer": {"name": "sgd", "lr": 1e30}}, False, "diverged"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_says_why_it_stopped(client, options, success, message):
    result = minimize(bowl, [0, 0], ([1, 1],), client=client, **options)
    assert result.success is success and message in result.message


@pytest.mark.parametrize(
    "settings",
    [{}, {"accumulate": 5}, {"optimizer": {"name": "rprop", "lr": 200, "step_sizes": [1e-9, 200]}}],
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
