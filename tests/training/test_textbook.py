"""What a course on optimization teaches, seen through the service."""

import numpy as np
import pytest

from examples import digits

CURVATURE = np.array([[4.0, 1.0, 0.5], [1.0, 3.0, 0.2], [0.5, 0.2, 2.0]])
START = (1.0, -2.0, 3.0)


def steps_down_a_slope(create, optimizer, count):
    session = create(np.zeros(1), optimizer=optimizer)
    return [-session.step(np.ones(1)).item() for _ in range(count)]


def test_momentum_of_nine_tenths_reaches_ten_times_the_plain_step(create):
    (plain,) = steps_down_a_slope(create, {"name": "sgd", "lr": 0.1}, 1)
    steps = steps_down_a_slope(create, {"name": "momentum", "lr": 0.1, "momentum": 0.9}, 150)
    assert steps[0] == plain == 0.1
    assert steps[-1] == pytest.approx(10 * plain)


def test_nesterovs_eval_view_follows_the_look_ahead_equations(create):
    held, theta, m = np.array(START), np.array(START), np.zeros(3)
    session = create(held, optimizer={"name": "nesterov", "lr": 0.05, "momentum": 0.8})
    for _ in range(20):
        session.update(held, CURVATURE @ held)
        m = 0.8 * m - 0.05 * CURVATURE @ (theta + 0.8 * m)
        theta += m
        assert session.params(view="eval") == pytest.approx(theta, abs=1e-12)
        assert held == pytest.approx(theta + 0.8 * m, abs=1e-12)


def test_adagrad_stalls_where_rmsprop_goes_on(create):
    """A cliff leaves one large gradient in the sum of squares, and a gentle slope follows."""
    distances = {}
    for name, options in [("adagrad", {}), ("rmsprop", {"alpha": 0.9})]:
        optimizer = {"name": name, "lr": 0.1, "eps_inside_sqrt": True, **options}
        session = create(np.zeros(1), optimizer=optimizer)
        steps = [-session.step(np.array([slope])).item() for slope in [100.0] + [1.0] * 200]
        distances[name] = sum(steps[-50:])
    assert distances["adagrad"] == pytest.approx(50 * 0.1 / 100, rel=0.01)
    assert distances["rmsprop"] == pytest.approx(50 * 0.1, rel=0.01)


@pytest.mark.parametrize(("name", "same"), [("sgd", True), ("adam", False)])
def test_l2_equals_decoupled_decay_under_sgd_and_not_under_adam(create, name, same):
    ends = []
    for decay in [{}, *({"weight_decay": 0.5, "decoupled_weight_decay": d} for d in (False, True))]:
        w = np.array(START)
        session = create(w, optimizer={"name": name, "lr": 0.02, **decay})
        for _ in range(20):
            session.update(w, CURVATURE @ (w - 1))
        ends.append(w)
    undecayed, l2, decoupled = ends
    assert abs(decoupled - undecayed).max() > 0.1
    assert abs(decoupled - l2).max() < 1e-12 if same else abs(decoupled - l2).max() > 0.1


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
def test_newton_solves_a_quadratic_in_one_step(create, dtype, tolerance):
    w, bottom = np.array(START, dtype), np.array([0.5, 0.25, -1])
    reply = create(w, optimizer="newton").update(w, CURVATURE @ (w - bottom), hessian=CURVATURE)
    assert w == pytest.approx(bottom, abs=tolerance)
    assert reply.damping == 0


@pytest.mark.slow
def test_newton_solves_logistic_regression_in_under_ten_steps(create):
    from sklearn.linear_model import LogisticRegression

    rng, w = np.random.default_rng(0), np.zeros(3)
    x = rng.standard_normal((200, 3))
    y = rng.random(200) < 1 / (1 + np.exp(-x @ START))
    session = create(w, optimizer={"name": "newton", "weight_decay": 0.5})
    for _ in range(9):
        p = 1 / (1 + np.exp(-x @ w))
        session.update(w, x.T @ (p - y), hessian=x.T * (p * (1 - p)) @ x)
    fitted = LogisticRegression(C=1 / 0.5, fit_intercept=False, tol=1e-12).fit(x, y)
    assert w == pytest.approx(fitted.coef_[0], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sgd", "momentum", "adam"])
def test_the_hunt_takes_a_relu_network_past_95_percent_on_digits(create, name):
    images, held_out_images, labels, held_out_labels = digits.load_data()
    rng = np.random.default_rng(0)
    params, rates = digits.initial_params(rng), []
    session, since_restart = create(params, optimizer=name, schedule="hunt"), 0
    while since_restart < 600:
        batch = rng.choice(len(labels), 64)
        loss, grads = digits.loss_and_gradients(params, images[batch], labels[batch])
        reply = session.update(params, grads, loss=loss)
        since_restart = 0 if reply.restarted else since_restart + 1
        rates += [] if reply.restarted else [reply.lr]
    assert rates[0] == 10
    assert rates[-1] < 10
    assert digits.accuracy(params, held_out_images, held_out_labels) > 0.95
