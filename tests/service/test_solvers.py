"""`lbfgs` and `newton` through the protocol. Their mathematics is tested in tests/solvers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from scipy.optimize import minimize, rosen, rosen_der, rosen_hess

from gradwire_service.optim import RULES
from tests.service.calls import JSON, RAW, SGD, Session, bits, follow, ok, open_file, refused
from tests.service.descents import descend
from tests.solvers import driver

START = {"x": np.array([-1.2, 1.0, -0.5, 0.8])}
BOUNDS = {"x": [-1.5, [None, None, 0.9, None]]}
BOX = [-1.5] * 4, [np.inf, np.inf, 0.9, np.inf]
each_solver = pytest.mark.parametrize("name", ["lbfgs", "newton"])


def valley(name):
    def fun(x):
        x = x.astype(float)
        return rosen(x), rosen_der(x), *([rosen_hess(x)] * (name == "newton"))

    return fun


def logarithms(name):
    """It is NaN below zero, where a first step leads."""

    def fun(x):
        return (
            np.sum(x - 1e-3 * np.log(x)),
            1 - 1e-3 / x,
            *([np.diag(1e-3 / x**2)] * (name == "newton")),
        )

    return fun


def as_bytes(points):
    return [point.tobytes() for point in points]


@each_solver
def test_a_session_takes_the_solvers_own_path_to_scipys_minimum(create, name, dtype):
    gtol = 1e-8 if dtype == "float64" else 1e-3
    session = create(START, optimizer=name, bounds=BOUNDS, stop={"gtol": gtol}, dtype=dtype)
    run = descend(session, valley(name))
    box = BOX[0], [np.inf, np.inf, np.dtype(dtype).type(0.9), np.inf]
    alone = driver.run(
        RULES[name]().solver(), valley(name), START["x"], box, gtol=gtol, dtype=dtype
    )
    assert as_bytes(run.points) == as_bytes(alone.points)
    assert run.last["converged"]
    assert "lr" not in run.last
    theirs = minimize(valley("lbfgs"), run.x, jac=True, bounds=zip(*BOX, strict=True), tol=1e-14)
    np.testing.assert_allclose(run.x, theirs.x, atol=1e-3)
    assert [point["loss"] for point in session.history()] == run.losses


@each_solver
def test_a_kill_a_fork_or_an_export_at_any_step_changes_no_bit(
    create, second_service, replica, name
):
    settings = {"optimizer": name, "bounds": BOUNDS, "stop": {"max_steps": 24}}
    whole = descend(create(START, **settings), fun := valley(name))
    assert any(loss > min(whole.losses[:step]) for step, loss in enumerate(whole.losses) if step)
    session, points = create(START, **settings).on(replica), []
    for step in range(len(whole.points)):
        if step == 2:
            second_service.kill()
            second_service.start()
        copies = session.fork(), Session.restore(replica, session.checkpoint())
        for copy in copies:
            assert as_bytes(descend(copy, fun, most=3).points) == as_bytes(whole.points[step:][:3])
            copy.request("DELETE")
        points += descend(session, fun, most=1).points
    assert as_bytes(points) == as_bytes(whole.points)
    assert session.params()["x"].tobytes() == whole.x.tobytes()


@each_solver
def test_a_session_with_only_shapes_solves_and_exports(http, create, name):
    session = create(shapes=[{"name": "x", "shape": [4]}], optimizer=name, stop={"gtol": 1e-6})
    begun = descend(session, valley(name), most=3, x=START["x"])
    copy = Session.restore(http, session.checkpoint())
    runs = [descend(each, valley(name), x=begun.x) for each in (session, copy)]
    assert as_bytes(runs[0].points) == as_bytes(runs[1].points)
    assert runs[0].last["converged"]
    assert abs(rosen_der(runs[0].x)).max() <= 1e-6


@pytest.mark.parametrize(("name", "encoding"), [("lbfgs", JSON), ("lbfgs", RAW), ("newton", JSON)])
def test_what_is_not_finite_is_too_far(create, name, encoding):
    session = create({"x": [0.5, 0.2]}, optimizer=name, stop={"gtol": 1e-8})
    run = descend(session, logarithms(name), encoding)
    assert np.isnan(run.losses).any()
    assert run.last["converged"]
    np.testing.assert_allclose(run.x, 1e-3)


@pytest.mark.parametrize(
    "bad",
    [
        *({"loss": loss, "grads": {"x": [1]}} for loss in (None, "NaN", "Infinity", "-Infinity")),
        {"loss": 0, "grads": {"x": [None]}},
        {"loss": "NaN"},
        {"loss": "NA", "grads": []},
    ],
    ids=str,
)
def test_each_way_to_say_too_far_backs_off_but_none_can_start(create, bad):
    session = create({"x": [0.0]}, optimizer="lbfgs")
    with session.unchanged():
        refused(session.request("POST", "/step", json=bad), 422, "finite")
    out = session.deltas({"x": [-1]}, loss=1)["x"]
    first, again = (session.request("POST", "/step", json=bad | {"step": 1}) for _ in range(2))
    assert first.content == again.content
    assert -out < session.read(first)["deltas"]["x"] < 0


@each_solver
@pytest.mark.parametrize("fault", ["noisy", "gradient"])
def test_a_fault_in_the_function_ends_in_a_reason_that_names_it(create, name, fault):
    random = np.random.default_rng(0)

    def fun(x):
        loss, gradient, *hessian = valley(name)(x)
        noise = random.normal(0, 0.3) if fault == "noisy" else 0
        return loss + noise, gradient * (1 if fault == "noisy" else -1), *hessian

    run = descend(create(START, optimizer=name, stop={"gtol": 1e-6, "ftol": 1e-9}), fun)
    assert (run.last["done"], run.last["converged"]) == (True, False)
    assert fault in run.last["reason"]
    assert run.x.tobytes() == run.best.tobytes()


@each_solver
def test_decay_and_maximize_are_part_of_the_objective(create, name):
    optimizer = {"name": name, "maximize": True, "weight_decay": 3}
    session = create(START, optimizer=optimizer, stop={"gtol": 1e-7})
    run = descend(session, lambda x: [-each for each in valley(name)(x)])
    assert run.last["converged"]
    assert abs(rosen_der(run.x) + 3 * run.x).max() <= 1e-7


@each_solver
def test_without_a_stop_a_run_ends_and_goes_on_if_the_function_changes(create, name):
    session = create(START, optimizer=name)
    run = descend(session, valley(name))
    assert run.last["converged"]
    again = descend(session, valley(name))
    assert (len(again.points), again.x.tobytes()) == (1, run.x.tobytes())
    moved = descend(session, lambda x: valley(name)(x - 0.125))
    np.testing.assert_allclose(moved.x, run.x + 0.125, atol=1e-5)


@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize("team", [{"accumulate": 2}, {"workers": {"mode": "sync", "count": 2}}])
def test_a_loss_may_come_in_shares(create, team, reduce):
    params = {"x": np.array([0.5, 0.2])}
    session = create(params, optimizer="lbfgs", stop={"gtol": 1e-7}, reduce=reduce, **team)

    @np.errstate(all="ignore")
    def send(worker):
        x = params["x"]
        loss, grad = (-np.log(x).sum(), -1 / x) if worker == "a" else (x.sum(), np.ones(2))
        fields = {"worker": worker, "step": step} if "workers" in team else {}
        return session.step({"x": grad}, loss=loss, weight=1 if worker == "a" else 1000, **fields)

    step, reply = 0, {"done": False}
    with ThreadPoolExecutor(2 if "workers" in team else 1) as pool:
        while not reply["done"]:
            _, reply = pool.map(send, "ab")
            params, step = follow(params, reply), reply["step"]
    assert reply["converged"]
    assert None in [point["loss"] for point in session.history()]
    np.testing.assert_allclose(params["x"], 1e-3, rtol=1e-4)


@pytest.mark.parametrize("size", [3, 5, 8, 11])
@pytest.mark.parametrize("offset", [1e3, 1e6, 1e9])
def test_a_run_ends_on_the_point_that_met_gtol_and_not_on_a_later_probe(create, offset, size):
    def fun(x):
        return offset + np.sum(scales * (np.cosh(x - 0.7) - 1)), scales * np.sinh(x - 0.7)

    scales = np.geomspace(0.2, 20, size)
    run = descend(create({"x": np.zeros(size)}, optimizer="lbfgs", stop={"gtol": 1e-9}), fun)
    assert run.last["reason"] == "Converged: the gradient is within gtol=1e-09."
    assert abs(fun(run.x)[1]).max() <= 1e-9


@pytest.mark.parametrize("loss", [1e6, "NaN"])
@pytest.mark.parametrize(
    "change", [{"bounds": {"x": [-9, 9]}}, {"optimizer": {"history_size": 3}}], ids=str
)
def test_a_search_that_new_settings_break_off_goes_on_from_its_best_point(create, change, loss):
    session = create(START, optimizer="lbfgs", stop={"gtol": 1e-6})
    trial = descend(session, valley("lbfgs"), most=1).x
    session.patch(**change)
    assert bits(session.params(view="best")) == bits(START)
    back = follow({"x": trial}, session.step({"x": np.ones(4)}, loss=loss))
    assert bits(back) == bits(START)
    assert descend(session, valley("lbfgs")).last["converged"]


def test_a_worker_that_leaves_takes_its_share_of_the_function_along(create):
    session = create(
        x := {"x": np.zeros(1)}, optimizer="lbfgs", workers={"mode": "sync", "count": 2}
    )

    def send(worker):
        gap, least = (x["x"] - 1, 0) if worker == "a" else (x["x"] - 5, 50)
        return session.step({"x": 2 * gap}, loss=gap @ gap + least, worker=worker, step=step)

    step, reply, team = 0, {"done": False}, "ab"
    with ThreadPoolExecutor(2) as pool:
        while not reply["done"]:
            *_, reply = pool.map(send, team)
            x, step, team = follow(x, reply), reply["step"], "b"
            ok(session.request("DELETE", "/workers/a"), 204)
    assert reply["converged"]
    assert x["x"] == pytest.approx([5])


def test_without_a_stop_another_gradient_alone_starts_a_new_run(create):
    session = create({"x": [0.0]}, optimizer="newton")
    assert descend(session, lambda x: ((x - 3) @ (x - 3), 2 * (x - 3), 2 * np.eye(1))).last["done"]
    assert not session.step({"x": [4]}, loss=0, hessian=[[2]])["done"]


@pytest.mark.parametrize("frozen_from", [0, 4])
def test_a_tensor_without_a_gradient_stands_still(create, frozen_from):
    optimizer = {"name": "lbfgs", "weight_decay": 0.5}
    session = create(params := {"x": np.ones(2), "frozen": np.ones(2)}, optimizer=optimizer)
    for step in range(100):
        x, frozen = params["x"], params["frozen"]
        gap = x - 5 * frozen - 1
        grads = {"x": 2 * gap} | ({"frozen": -10 * gap} if step < frozen_from else {})
        params = follow(params, reply := session.step(grads, RAW, loss=gap @ gap))
        if reply["done"]:
            break
        assert step < frozen_from or bits(params)["frozen"] == bits({"f": frozen})["f"]
    assert reply["done"]
    assert frozen_from or (reply["converged"] and params["x"] == pytest.approx([4.8, 4.8]))


def test_adam_hands_over_to_lbfgs(create):
    session = create(START, optimizer="adam", stop={"max_steps": 3})
    descend(session, lambda x: (-1, rosen_der(x)))
    session.patch(optimizer="lbfgs", stop={"max_steps": None, "gtol": 1e-6})
    run = descend(session, valley("lbfgs"))
    assert run.last["converged"]
    assert abs(rosen_der(run.x)).max() <= 1e-6
    session.patch(optimizer=SGD, stop=None)
    assert {name.split("/")[0] for name in session.state()} == {"params", "state"}


@pytest.mark.parametrize(
    "settings", [{"optimizer": {"name": "newton", "lr": 0.5}}, {"clip": {"norm": 1e9}}], ids=str
)
def test_newton_takes_the_plain_step_where_settings_ask_for_one(create, settings):
    sessions = [create(START, **{"optimizer": "newton"} | settings) for _ in range(2)]
    for loss in 1, 100:
        step = {"grads": {"x": np.ones(4)}, "hessian": np.eye(4).tolist()}
        with_loss, without = sessions[0].step(**step, loss=loss), sessions[1].step(**step)
        assert bits(with_loss["deltas"]) == bits(without["deltas"])
        assert "done" not in with_loss


@pytest.mark.parametrize(
    ("settings", "mention"),
    [
        ({"optimizer": {"name": "lbfgs", "lr": 0.1}}, "leave lr out"),
        ({"optimizer": "adam", "groups": [{"match": ["x"], "name": "lbfgs"}]}, "no group"),
        ({"groups": [{"match": ["x"], "weight_decay": 1}]}, "groups"),
        ({"schedule": "hunt"}, "schedule"),
        ({"schedule": {"name": "constant", "warmup_steps": 5}}, "schedule"),
        ({"clip": {"norm": 1}}, "clip"),
        ({"ema": 0.9}, "ema"),
        ({"wire": "bfloat16"}, "wire"),
        ({"reduce": "trimmed_mean"}, "trimmed_mean"),
        ({"workers": {"mode": "async"}}, "async"),
        ({"workers": {"mode": "sync", "count": 3, "quorum": 2}}, "quorum"),
    ],
    ids=str,
)
def test_what_lbfgs_cannot_work_with_is_refused(http, settings, mention):
    creation = {"params": {"x": 0, "y": 0}, "optimizer": "lbfgs"} | settings
    refused(http.post("/v1/sessions", json=creation), 422, "lbfgs", mention)


def test_a_step_of_lbfgs_has_a_loss_and_no_rate(create):
    session = create({"x": [0.0]}, optimizer="lbfgs")
    with session.unchanged():
        refused(session.send({"x": [1]}), 422, "lbfgs needs a loss")
        refused(session.send({"x": [1]}, loss=1, lr=0.1), 422, "cannot set its options")
    ok(session.send({"x": [1]}, loss=1, lr=1))


@each_solver
def test_a_checkpoint_with_a_damaged_memory_is_refused(create, name):
    session = create(START, optimizer=name)
    descend(session, valley(name), most=4)
    arrays, metadata = open_file(session.checkpoint())
    entries = [entry for entry in arrays if entry.startswith(("solver/", "best/"))]
    longer = ({**arrays, entry: np.append(arrays[entry], 1.0)} for entry in entries)
    without = (
        {k: v for k, v in arrays.items() if folder not in k} for folder in ("solver/", "best/")
    )
    with session.unchanged():
        for damaged in (*longer, *without):
            refused(session.send_checkpoint(safetensors.numpy.save(damaged, metadata)), 422)
