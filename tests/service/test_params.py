"""Reading and replacing the server's copy of the parameters."""

import numpy as np
import pytest
from pytest import approx

from tests.service.calls import JSON, RAW, SAFETENSORS, SGD, Rows, bits, ok, refused

SHAPES = [{"name": n, "shape": s} for n, s in {"w": [2, 3], "s": [], "e": [0, 3], "b": [3]}.items()]
MOMENTUM = {"name": "momentum", "lr": 0.1}


@pytest.mark.parametrize("accept", [JSON, RAW, SAFETENSORS])
def test_params_come_back_with_the_bits_that_went_in(create, encoding, accept, dtype):
    session = create(shapes=SHAPES, dtype=dtype, wire="int8")
    params, limits = session.random(0), np.finfo(dtype)
    params["b"][:] = limits.max, limits.smallest_subnormal, -0.0
    replaced = ok(session.send_params(params, encoding)).json()
    reply = session.read(session.request("GET", "/params", headers={"accept": accept}))
    assert bits(reply.pop("params")) == bits(params)
    assert replaced == reply | {"applied": True}


def test_with_shapes_alone_steps_work_and_there_is_nothing_to_get(create):
    session = create(shapes={"w": [1]}, optimizer=SGD)
    assert session.deltas({"w": [1]})["w"].tolist() == [-0.1]
    assert not session.show()["has_params"]
    refused(session.request("GET", "/params"), 409, "PUT")


def test_a_reply_can_be_sent_back_as_it_is(create):
    source, target = create({"w": [1, 2]}), create(shapes={"w": [2]})
    ok(target.request("PUT", "/params", content=source.request("GET", "/params").content))
    assert target.params()["w"].tolist() == [1, 2]


def test_only_the_first_initial_put_counts(create, encoding):
    session = create(shapes={"w": [1]})
    assert ok(session.send_params({"w": [1]}, encoding, initial=True)).json()["applied"]
    with session.unchanged():
        reply = ok(session.send_params({"w": [2]}, encoding, initial=True)).json()
    assert (reply["applied"], reply["step"]) == (False, 0)


def test_a_caller_from_before_a_put_is_given_the_new_params(create, encoding):
    session = create({"w": [1]}, optimizer=MOMENTUM)
    before = session.step({"w": [1]}, encoding, step=0)
    assert ok(session.send_params({"w": [5]}, encoding)).json()["step"] == 2
    with session.unchanged():
        late = session.step({"w": [1]}, encoding, step=1, stamp=before["stamp"])
    assert (late["applied"], late["step"], late["params"]["w"].tolist()) == (False, 2, [5])
    assert late["reason"] == "The parameters were replaced after this gradient's step."
    with_moments = session.deltas({"w": [1]}, encoding, step=2, stamp=late["stamp"])
    assert with_moments["w"].item() == approx(-0.19)


def test_a_put_keeps_the_gradients_that_were_accumulated(create):
    session = create({"w": [1]}, optimizer=SGD, accumulate=2)
    session.step({"w": [100]})
    ok(session.send_params({"w": [5]}))
    assert [session.deltas({"w": [1]})["w"].item() for _ in range(2)] == approx([-5.05, 0])


def test_the_eval_view_is_the_moving_average(create, encoding):
    session = create({"w": [1]}, optimizer=SGD, ema=0.75)
    for _ in range(2):
        session.step({"w": [4]})
    assert session.params(encoding)["w"].item() == approx(0.2)
    average = 0.75 * (0.75 * 1 + 0.25 * 0.6) + 0.25 * 0.2
    assert session.params(encoding, view="eval")["w"].item() == approx(average)


@pytest.mark.parametrize("encoding", [JSON, SAFETENSORS])
@pytest.mark.parametrize(
    ("params", "mentions"),
    [
        ({"w": np.ones((2, 3))}, ["'bias'"]),
        ({"w": np.ones((2, 3)), "bais": [1]}, ["'bais'", "'bias'"]),
        ({"w": np.ones((3, 2)), "bias": [1]}, ["'w'", "transposed"]),
        ({"w": Rows([0], [[1, 1, 1]]), "bias": [1]}, ["'w'", "whole"]),
        ({"w": np.ones((2, 3)), "bias": [1e39]}, ["'bias'", "float32"]),
    ],
)
def test_params_must_all_be_there_and_fit(create, encoding, params, mentions):
    session = create({"w": np.zeros((2, 3)), "bias": [0]}, dtype="float32")
    with session.unchanged():
        refused(session.send_params(params, encoding), 422, *mentions)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_params_must_be_finite(create, encoding, value):
    session = create({"a": [0], "b": [0]})
    with session.unchanged():
        refused(session.send_params({"a": [1], "b": [value]}, encoding), 422, "'b'", "finite")


def test_a_caller_hears_of_new_parameters_at_step_0(http):
    created = http.post("/v1/sessions", json={"optimizer": "sgd", "params": {"w": [1]}}).json()
    path = f"/v1/sessions/{created['id']}"
    assert http.put(f"{path}/params", json={"params": {"w": [5]}}).json()["step"] == 0
    late = {"step": 0, "stamp": created["stamp"], "grads": {"w": [1]}}
    reply = http.post(f"{path}/step", json=late).json()
    assert (reply["applied"], reply["params"], reply["step"]) == (False, {"w": [5]}, 0)
    assert http.post(f"{path}/step", json=late | {"stamp": reply["stamp"]}).json()["applied"]


def test_a_key_that_a_patch_has_used_does_not_swallow_a_put(create):
    session, key = create({"w": [1]}), {"idempotency-key": "k"}
    ok(session.request("PATCH", json={"ema": 0.5}, headers=key))
    ok(session.request("PUT", "/params", json={"params": {"w": [9]}}, headers=key))
    assert session.params()["w"].tolist() == [9]
