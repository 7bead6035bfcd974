"""`bounds` hold for every rule, in the caller's own arithmetic."""

import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear

from gradwire_service.optim import RULES
from tests.service.calls import RAW, SGD, Parts, Rows, Session, bits, follow, ok, open_file, refused

W = {"w": [0.5, 0.5]}
FAST = {"name": "sgd", "lr": 10}


def refusal(http, *mentions, params=W, **settings):
    refused(http.post("/v1/sessions", json={"params": params, **settings}), 422, *mentions)


@pytest.mark.parametrize("rule", RULES)
def test_the_callers_sum_is_never_outside(create, rule, dtype):
    random = np.random.default_rng(0)
    low, high = -(10 ** random.uniform(-9, 0, (3, 4))), 10 ** random.uniform(-9, 0, (3, 4))
    params = {"w": np.zeros((3, 4), dtype)}
    optimizer = {"name": rule} | ({} if rule == "lbfgs" else {"lr": 0.7})
    bounds = {"w": [low.tolist(), high.tolist()]}
    session = create(params, optimizer=optimizer, bounds=bounds, dtype=dtype)
    extra, touched = {"hessian": np.eye(12).tolist()} if rule == "newton" else {}, False
    for step in range(12):
        reply = session.step(session.random(step, 5), loss=-step, **extra)
        w = (params := follow(params, reply))["w"].astype(float)
        assert ((low <= w) & (w <= high)).all()
        touched |= (np.isclose(w, low, atol=0) | np.isclose(w, high, atol=0)).any()
    assert touched
    assert bits(session.params()) == bits(params)
    shipped = session.params(view="eval")["w"]
    assert ((low <= shipped) & (shipped <= high)).all()


def test_adam_in_bounds_is_torchs_with_a_clamp_after_each_step(create, encoding):
    params = {"p": np.full(6, 0.5), "free": np.zeros(2)}
    session = create(params, optimizer={"name": "adam", "lr": 0.3}, bounds={"p": [0.1, 0.9]})
    theirs = {name: torch.tensor(array) for name, array in params.items()}
    optimizer = torch.optim.Adam(theirs.values(), lr=0.3)
    for step in range(15):
        params = follow(params, session.step(grads := session.random(step), encoding))
        for name, tensor in theirs.items():
            tensor.grad = torch.tensor(grads[name])
        optimizer.step()
        theirs["p"].clamp_(0.1, 0.9)
        for name, tensor in theirs.items():
            np.testing.assert_allclose(params[name], tensor, atol=1e-12)


def test_newton_without_a_loss_lands_on_the_minimum_in_the_box(create):
    random = np.random.default_rng(1)
    a, b = random.standard_normal((9, 6)) + 1, 4 * random.standard_normal(9)
    session = create({"w": np.zeros(6)}, optimizer="newton", bounds={"w": [-0.3, 0.4]})
    found = session.deltas({"w": -a.T @ b}, hessian=(a.T @ a).tolist())["w"]
    np.testing.assert_allclose(found, lsq_linear(a, b, (-0.3, 0.4), "bvls").x, atol=1e-10)
    assert not np.allclose(found, np.linalg.lstsq(a, b)[0].clip(-0.3, 0.4), atol=0.01)


def test_schedule_free_ships_the_bound_that_it_presses_on(create):
    optimizer = {"name": "schedule_free_adamw", "lr": 0.2}
    session = create({"w": [0.5]}, optimizer=optimizer, bounds={"w": [0, None]})
    for _ in range(60):
        session.step({"w": [1.0]})
    assert session.params(view="eval")["w"] == pytest.approx([0], abs=0.02)


def test_rows_and_parts_are_bounded(create):
    params = {"skipped": np.ones(2), "table": np.zeros((256, 2))}
    session = create(params, optimizer=FAST, bounds={"table": [[-1, -2], None]})
    rows = session.deltas({"table": Rows(np.array([3]), np.ones((1, 2)))})["table"]
    assert rows.values.tolist() == [[-1, -2]]
    parts = Parts(session, {"table": np.ones((256, 2))}, 256, step=1)
    previews = b"".join(response.content for response in parts.put_all())
    assert previews == ok(parts.commit()).content
    assert (session.params()["table"] == [-1, -2]).all()


@pytest.mark.parametrize(
    ("pair", "lows", "highs"),
    [
        ([0, 1], [0] * 4, [1] * 4),
        ([[0], [1]], [0] * 4, [1] * 4),
        (["0", "1e0"], [0] * 4, [1] * 4),
        *(([0, end], [0] * 4, [10.5] * 4) for end in (None, {}, [], "NA", "Inf", "Infinity")),
        (["-inf", 1], [-9.5] * 4, [1] * 4),
        ([[[0, None], [0.25, -1]], 1], [0, -9.5, 0.25, -1], [1] * 4),
        ([[0, None, 0.25, -1], None], [0, -9.5, 0.25, -1], [10.5] * 4),
        ([[0, -1], [[1], [2]]], [0, -1, 0, -1], [1, 1, 2, 2]),
        ([0.5, 0.5], [0.5] * 4, [0.5] * 4),
    ],
    ids=str,
)
def test_ways_to_write_a_pair(create, pair, lows, highs):
    for sign, ends in (1, lows), (-1, highs):
        session = create({"w": np.full((2, 2), 0.5)}, optimizer=FAST, bounds={"w": pair})
        session.step({"w": np.full((2, 2), sign)})
        assert session.params()["w"].ravel().tolist() == ends
        again = create({"w": np.full((2, 2), 0.5)}, bounds=session.created["bounds"])
        assert again.created["bounds"] == session.created["bounds"]


def test_a_name_beats_a_pattern(create):
    params = {"k1": 0.0, "k2": 0.0, "k[0]": 0.0, "name": 0.0}
    bounds = {"k2": [None, None], "k*": [-1, 1], "k[0]": [-2, 2]}
    session = create(params, optimizer=FAST, bounds=bounds)
    session.patch(bounds={"name": [-3, 3]})
    assert session.deltas(dict.fromkeys(params, 1)) == {"k1": -1, "k2": -10, "k[0]": -2, "name": -3}


@pytest.mark.parametrize(
    ("bounds", "mentions"),
    [
        ({"w": [0, [1, 0.25]]}, ["'w'[1] is 0.5", "outside its bounds [0.0, 0.25]"]),
        ({"w": [1, 0]}, ["'w'[0]", "above the high side"]),
        ({"W": [0, 1]}, ["matches no tensor", "'w'"]),
        ({"w*": [0, 1], "*": [0, 2]}, ["both", "'w*'"]),
        ({"w": [0]}, ["[low, high]"]),
        ({"w": 1}, ["[low, high]"]),
        ({"w": [[0, 1]] * 3}, ["[low, high]"]),
        ({"w": [[0, 0, 0], 1]}, ["shape [3]", "'w'"]),
        ({"w": [[0, [0, 0]], 1]}, ["unequal length"]),
        *(({"w": [bad, 1]}, ["low side"]) for bad in (True, "NaN", "inf", "0,5", {"a": 1})),
        ([[0, 1], [0, 1]], ["object of names"]),
    ],
    ids=str,
)
def test_bounds_that_cannot_hold_are_refused(http, bounds, mentions):
    refusal(http, *mentions, bounds=bounds)


def test_lossy_deltas_are_refused_and_lossy_gradients_are_not(http, create):
    refusal(http, "bounds", "wire", bounds={"w": [0, 1]}, wire="int8")
    create(W, bounds={"w": [0, 1]}, wire={"up": "int8"})


def test_a_float32_start_may_be_written_as_its_bound(create):
    session = create({"w": [0.1, 0.1]}, dtype="float32", bounds={"w": [[0, 0.1], 0.1]})
    session.step({"w": [-1, -1]})
    free, fixed = session.params()["w"]
    assert float(free) <= 0.1
    assert fixed == np.float32(0.1)


def test_no_route_puts_the_parameters_outside(http, create):
    session = create(W, optimizer=SGD, bounds={"w": [0, 1]})
    with session.unchanged():
        refused(session.send_params({"w": np.array([0, 2.0])}, RAW), 422, "'w'[1] is 2.0")
        for method, route in ("PATCH", ""), ("POST", "/fork"):
            changes = {"bounds": {"w": [0.75, 1]}}
            refused(session.request(method, route, json=changes), 422, "'w'[0]", "outside")
        inside, outside = np.full(2, 0.5).tobytes(), np.full(2, 1.5).tobytes()
        file = session.checkpoint().replace(inside, outside)
        assert open_file(file)[0]["params/w"][0] == 1.5
        refused(session.send_checkpoint(file), 422, "'w'[0]", "outside")
    assert Session.restore(http, session.checkpoint()).created["bounds"] == {"w": [0, 1]}
    assert session.patch(bounds={"w": None})["bounds"] is None


def test_bounds_need_the_parameters(create):
    session = create(shapes={"w": [2]}, bounds={"w": [1, 2]})
    refused(session.send({"w": [1, 1]}), 409, "bounds need the parameters")
    ok(session.send_params({"w": [1, 2]}))
    assert session.deltas({"w": [1, -1]})["w"].tolist() == [0, 0]
