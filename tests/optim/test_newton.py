import numpy as np
import pytest

from gradwire.protocol.errors import Invalid
from gradwire_service.optim import EXTRAS
from tests.optim.engine import Run, gradients, rule

pytestmark = pytest.mark.slow

H = np.array([[4.0, 1.0, 0.5], [1.0, 3.0, 0.2], [0.5, 0.2, 2.0]])
W, G = np.array([1.0, -2.0, 3.0]), np.array([0.3, 0.7, -1.1])


def newton(dtype="float64", **options):
    return Run({"name": "newton", **options}, dtype, {"a": W[:2], "b": W[2:]})


def step(run, g, hessian):
    return np.concatenate(list(run.step({"a": g[:2], "b": g[2:]}, hessian).values()))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_200_steps_match_the_equation(dtype, tolerance):
    run, w = newton(dtype, lr=0.5, damping=0.3, weight_decay=0.1, maximize=True), W.copy()
    rng, places = np.random.default_rng(0), {"a": [0, 1], "b": [2]}
    for grads in gradients(200, dtype, {"a": (2,), "b": (1,)}):
        curvature = H + np.cov(rng.standard_normal((3, 4)))
        run.step(grads, -curvature)
        moving = np.concatenate([places[name] for name in grads])
        matrix = curvature[np.ix_(moving, moving)] + (0.3 + 0.1) * np.eye(len(moving))
        w[moving] -= 0.5 * np.linalg.solve(matrix, 0.1 * w[moving] - run.flat(grads.values()))
        assert run.optimizer.params == pytest.approx(w, abs=tolerance)
        assert run.solution.damping == 0.3


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lr": 0.5, "damping": 0.3}, -0.5 * np.linalg.solve(H + 0.3 * np.eye(3), G)),
        ({"weight_decay": 0.3}, -np.linalg.solve(H + 0.3 * np.eye(3), G + 0.3 * W)),
        ({"weight_decay": 0.3, "decoupled_weight_decay": True}, -np.linalg.solve(H, G) - 0.3 * W),
    ],
)
def test_options_follow_the_equation(options, expected):
    assert step(newton(**options), G, H) == pytest.approx(expected, rel=1e-12)
    assert step(newton(**options, maximize=True), -G, -H) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "hessian", [-H, np.diag([1.0, -5.0, 2.0]), np.zeros((3, 3)), np.outer(W, W) / 3]
)
def test_without_positive_curvature_the_reported_damping_takes_it_downhill(hessian):
    run = newton()
    delta = step(run, G, hessian)
    assert delta @ G < 0
    assert run.solution.damping > 1e-9
    assert (hessian + run.solution.damping * np.eye(3)) @ delta == pytest.approx(-G)


def test_an_absent_tensor_is_held_still():
    delta = newton().step({"b": G[2:]}, H)
    assert delta == {"b": pytest.approx(-G[2] / H[2, 2])}


def test_groups_share_one_solve():
    rules = [{"name": "newton"}, {"name": "newton", "lr": 0.5, "damping": 2}]
    run = Run(rules, params={"a": W[:2], "b": W[2:]}, group_of=[0, 1])
    direction = np.linalg.solve(H + np.diag([0, 0, 2]), G)
    assert step(run, G, H) == pytest.approx(-direction * [1, 1, 0.5])


@pytest.mark.parametrize(("hessian", "cause"), [(H[:2], "3 by 3"), (H * np.inf, "infinity")])
def test_a_hessian_that_cannot_be_used_is_refused(hessian, cause):
    run = newton()
    with pytest.raises(Invalid, match=cause):
        run.optimizer.solve(*run.plan({"b": [1.0]}), {"hessian": hessian})


@pytest.mark.parametrize(
    ("hessian", "cause"),
    [
        (None, "needs a finite hessian"),
        (H * np.nan, "needs a finite hessian"),
        (np.triu(H), "Fill both triangles"),
        (H + np.triu(H, 1), "mean of it and its transpose"),
    ],
)
def test_the_hessian_is_checked_as_an_extra(hessian, cause):
    (extra,) = rule("newton").extras
    assert {"hessian": extra} == EXTRAS
    assert (extra.shape(3), extra.nbytes(3)) == (H.shape, H.nbytes)
    extra.check(H)
    with pytest.raises(Invalid, match=cause):
        extra.check(hessian)


def test_the_limit_names_the_memory():
    rule("newton").check({"w": (64, 64)})
    with pytest.raises(Invalid, match=r"4,096.*4,097.*n².*134 MB"):
        rule("newton").check({"w": (64, 64), "b": ()})
