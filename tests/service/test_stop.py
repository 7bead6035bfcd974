"""`stop` ends a run of any rule, says why, and leaves the caller on the best point."""

import numpy as np
import pytest

from gradwire_service.optim import RULES
from tests.service.calls import JSON, RAW, SGD, bits, follow, ok, refused
from tests.service.descents import descend


def bowl(x):
    return float((x - 1) @ (x - 1)), 2 * (x - 1)


def start(*values):
    return {"x": np.array(values, float)}


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_gives_up_on_its_best_point(create, rule, dtype):
    optimizer = {"name": rule} | ({} if rule == "lbfgs" else {"lr": 2.5})
    session = create(start(0.3, -7), optimizer=optimizer, stop={"max_steps": 6}, dtype=dtype)

    def fun(x):
        x = x.astype(float)
        return float(np.sum(x**4)), 4 * x**3, *([np.diag(12 * x**2 + 1)] * (rule == "newton"))

    run = descend(session, lambda x: fun(np.clip(x, -50, 50)), RAW if rule != "newton" else JSON)
    assert [reply["done"] for reply in run.replies] == [False] * 5 + [True]
    assert (run.last["converged"], run.last["reason"]) == (
        False,
        "Gave up: the run has taken max_steps=6.",
    )
    assert run.x.tobytes() in [
        p.tobytes() for p, f in zip(*run[:2], strict=True) if f == min(run.losses)
    ]
    assert bits(session.params()) == bits(session.params(view="best")) == bits({"x": run.x})


@pytest.mark.parametrize("stop", [{"gtol": 1e-6}, {"ftol": 1e-12}], ids=str)
def test_a_tolerance_ends_in_convergence(create, encoding, stop):
    run = descend(create(start(3, -2), optimizer=SGD, stop=stop), bowl, encoding)
    assert run.last["converged"]
    assert run.last["reason"].startswith("Converged")
    assert next(iter(stop)) in run.last["reason"]
    assert abs(run.x - 1).max() < 1e-6 < abs(run.points[-8] - 1).max()


def test_gtol_leaves_out_what_a_bound_holds_and_needs_no_loss(create):
    session = create(start(3, 3), optimizer=SGD, stop={"gtol": 1e-9}, bounds={"x": [[2, 0], None]})
    run = descend(session, lambda x: (None, bowl(x)[1]))
    assert run.last["converged"]
    assert run.x == pytest.approx([2, 1])


def test_a_narrow_box_is_no_convergence(create):
    settings = {"stop": {"gtol": 1e-3}, "bounds": {"x": [0, 1e-6]}}
    run = descend(create(start(0), optimizer={"name": "sgd", "lr": 1e-7}, **settings), bowl)
    assert run.x == [1e-6]


def test_decay_and_maximize_are_part_of_the_objective(create):
    optimizer = SGD | {"maximize": True, "weight_decay": 2}
    session = create(start(3), optimizer=optimizer, stop={"gtol": 1e-9})
    run = descend(session, lambda x: [-each for each in bowl(x)])
    assert run.last["converged"]
    assert run.x == pytest.approx([0.5])
    assert session.show()["status"]["best_loss"] == pytest.approx(-0.5)


@pytest.mark.parametrize("stop", [{"gtol": 1e-6}, {"ftol": 1e-9}], ids=str)
def test_a_biased_gradient_is_no_convergence(create, stop):
    session = create(start(3), optimizer=SGD, stop=stop)
    run = descend(session, lambda x: (bowl(x)[0], bowl(x)[1] + 1))
    assert not run.last["converged"]
    assert "gradient" in run.last["reason"]
    assert run.x == run.best


def test_a_best_point_that_no_delta_reaches_comes_as_params(create, encoding):
    session = create(start(1e-20), optimizer={"name": "sgd", "lr": 1}, stop={"max_steps": 2})
    session.step({"x": [-1]}, loss=0)
    first, again = (session.send({"x": [1]}, encoding, loss=1, step=1) for _ in range(2))
    assert first.content == again.content
    assert np.ravel(session.read(first)["params"]["x"]).tolist() == [1e-20]
    assert encoding != JSON or first.json()["deltas"] == {"x": [-1]}
    assert session.params()["x"] == [1e-20]


def test_without_losses_the_last_update_is_made(create):
    session = create(start(0), optimizer=SGD, stop={"max_steps": 2}, accumulate=2)
    replies = [session.step({"x": [1]}) for _ in range(4)]
    assert [reply["done"] for reply in replies] == [False, False, False, True]
    assert session.params(view="best")["x"] == pytest.approx([-0.2])


def test_a_run_stays_done_until_its_stop_or_parameters_change(create):
    session = create(start(3), optimizer=SGD, stop={"max_steps": 3})
    run = descend(session, bowl)
    session.patch(ttl_seconds=1000)
    later = session.step({"x": [5]}, loss=-1)
    assert (later["deltas"]["x"], later["applied"], later["done"]) == ([0], False, True)
    assert later["reason"] == run.last["reason"]
    assert ok(session.request("POST", "/step", json={"loss": "NaN"})).json()["done"]
    assert session.show()["status"] == {
        "steps": 3,
        "best_loss": run.losses[-1],
        **{name: run.last[name] for name in ("done", "converged", "reason")},
    }
    assert len(descend(session.fork(stop={"max_steps": 5}), bowl).points) == 2
    ok(session.send_params(start(9)))
    assert descend(session, bowl).x > run.x
    assert session.show()["status"]["steps"] == 3


def test_the_best_point_outlasts_a_change_of_rate_and_a_hunts_restart(create):
    hunt = {"name": "hunt", "probe_steps": 2}
    session = create(start(3), optimizer=SGD, schedule=hunt, stop={"max_steps": 99})
    x = follow(start(3), session.step({"x": [1]}, loss=2))
    assert session.step({"x": [1]}, loss=1)["restarted"]
    session.patch(optimizer={"lr": 0.01})
    session.step({"x": [1]}, loss=2)
    best = ok(session.request("GET", "/params?view=best")).json()
    assert (best["params"]["x"], best["loss"]) == (x["x"], 1)
    ok(session.request("PUT", "/params", json=best))


@pytest.mark.parametrize("change", [{"bounds": {"x": [-99, 99]}}, {"optimizer": "adam"}], ids=str)
def test_the_best_point_outlasts_other_bounds_or_another_rule(create, change):
    session = create(start(1.1), optimizer={"name": "sgd", "lr": 1.2}, stop={"max_steps": 10})
    descend(session, bowl, most=8)
    refusal = session.request("PATCH", json={"bounds": {"x": [2, 99]}})
    refused(refusal, 422, "outside its bounds", "best point")
    session.patch(**change)
    assert descend(session, bowl).x == [1.1]
    assert session.show()["loss"] == bowl(np.array([1.1]))[0]


def test_a_best_point_has_every_share_of_its_loss_and_from_that_point(create):
    session = create(start(0), optimizer=SGD, stop={"max_steps": 9}, accumulate=2)
    for loss in 5, 5, 1, "NaN", 0:
        session.step({"x": [1]}, loss=loss)
    assert session.show()["status"]["best_loss"] == 5
    ok(session.send_params(start(10)))
    for _ in range(2):
        session.step({"x": [1]}, loss=81)
    assert session.show()["status"]["best_loss"] == 81


def test_gtol_leaves_out_averaged_buffers(create):
    groups = [{"match": ["mean"], "average": True}]
    session = create({"x": 0, "mean": 0}, groups=groups, stop={"gtol": 1e-6})
    assert session.step({"x": 0, "mean": 1})["converged"]


def test_a_loss_that_is_missing_or_not_finite_is_no_convergence(create):
    refused(create(start(0), stop={"ftol": 1}).send({"x": [0]}), 422, "stop.ftol needs a loss")
    session = create(start(0), stop={"gtol": 1e-6})
    refused(session.send({"x": [0]}, loss="NaN"), 422, "not finite")
    session.step({"x": [1]}, loss=1)
    assert not session.step({"x": [0]}, loss="NaN")["done"]


def test_a_session_without_a_stop_has_no_best_point(create):
    session = create(start(0))
    assert "done" not in session.step({"x": [1]}, loss=1)
    refused(session.request("GET", "/params?view=best"), 409, "stop")


@pytest.mark.parametrize(
    ("settings", "mention"),
    [
        ({"workers": {"mode": "async"}}, "async workers"),
        ({"wire": "int8"}, "wire"),
        ({"groups": [{"match": ["a"], "maximize": True}]}, "maximize"),
        ({"stop": {"maxiter": 5}}, "max_steps"),
        ({"stop": {"gtol": -1}}, "stop.gtol"),
    ],
    ids=str,
)
def test_a_stop_that_cannot_work_is_refused(http, settings, mention):
    creation = {"params": {"a": 0, "b": 0}, "stop": {"gtol": 1e-5}} | settings
    refused(http.post("/v1/sessions", json=creation), 422, mention)
