"""A gradient that cannot be used is refused whole, by name, and leaves no trace."""

import numpy as np
import pytest
from pytest import approx

from tests.service.calls import JSON, RAW, SAFETENSORS, SGD, Parts, Rows, refused

ADAM = {"name": "adam", "lr": 0.1}
NAMED = pytest.mark.parametrize("encoding", [JSON, SAFETENSORS])
SETTINGS = [
    {},
    {"accumulate": 2},
    {"clip": {"value": 1}},
    {"clip": {"norm": 1}},
    {"groups": [{"match": ["bad"], "average": True}]},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_nan_and_infinity(create, encoding, dtype, settings):
    session = create({"a": [1], "bad": [1, 1], "c": [1]}, dtype=dtype, optimizer=ADAM, **settings)
    with session.unchanged():
        for value in (np.nan, np.inf, -np.inf):
            grads = {"a": [1], "bad": [1, value], "c": [1]}
            refused(session.send(grads, encoding, step=0), 422, "'bad'", code="invalid")


@pytest.mark.parametrize(
    "value", [None, "Inf", "NaN", "NA", True, "1", 1e39, 10**400, {}, [1]], ids=lambda v: str(v)[:8]
)
def test_a_json_value_that_is_no_float32(http, create, value):
    session, tensors = (
        create({"a": [1], "bad": [1, 1]}, dtype="float32", optimizer=ADAM),
        {"a": [1], "bad": [1, value]},
    )
    rows = {"bad": {"indices": [0, 1], "values": [1, value]}}
    with session.unchanged():
        refused(session.request("POST", "/step", json={"grads": tensors}), 422, "'bad'")
        refused(session.request("POST", "/step", json={"grads": rows}), 422, "'bad'")
        refused(session.request("PUT", "/params", json={"params": tensors}), 422, "'bad'")
    refused(http.post("/v1/sessions", json={"dtype": "float32", "params": tensors}), 422, "'bad'")
    deltas = session.deltas({"a": [-1], "bad": [1, 1]}, step=0)
    assert [*deltas["a"], *deltas["bad"]] == approx([0.1, -0.1, -0.1])


@pytest.mark.parametrize("bad", [np.array([True]), np.array([1e39])], ids=str)
def test_a_safetensors_value_that_is_no_float32(create, bad):
    session = create({"a": [1], "bad": [1]}, dtype="float32")
    with session.unchanged():
        refused(session.send({"a": [1], "bad": bad}, SAFETENSORS), 422, "'bad'")


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_finite_gradient_whose_square_overflows(create, encoding, dtype, accumulate):
    session = create({"a": [1], "bad": [1]}, dtype=dtype, optimizer=ADAM, accumulate=accumulate)
    with session.unchanged():
        grads = {"a": [1], "bad": [1e30 if dtype == "float32" else 1e200]}
        refused(session.send(grads, encoding), 422, "'bad'", "overflow")
    deltas = [session.deltas({"bad": [1]}, encoding, step=n) for n in range(accumulate)]
    assert deltas[-1]["bad"].item() == approx(-0.1)


def test_a_finite_delta_that_would_overflow_its_parameter(create, encoding):
    session = create({"a": [1], "bad": [3e38]}, dtype="float32", optimizer={"name": "sgd", "lr": 1})
    with session.unchanged():
        refused(session.send({"a": [1], "bad": [-1e38]}, encoding), 422, "'bad'", "overflow")


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (1e30, "overflow")])
@pytest.mark.parametrize("wire", [None, "bfloat16"])
def test_a_bad_value_at_the_end_of_a_long_body(create, wire, value, cause):
    shapes = [{"name": "a", "shape": [300_000]}, {"name": "bad", "shape": [3]}]
    session = create(shapes=shapes, dtype="float32", optimizer=ADAM, wire=wire)
    grads = session.random(0) | {"bad": [1, 1, value]}
    with session.unchanged():
        refused(session.send(grads, RAW), 422, "'bad'", cause)
        parts = Parts(session, grads, 1 << 17, step=0)
        assert [response.status_code for response in parts.put_all()] == [200, 200, 204]
        refused(parts.commit(), 422, "'bad'", cause)


def test_no_gradient_at_all(create, encoding):
    session = create({"w": [1]})
    with session.unchanged():
        refused(session.send({}, encoding), 422, "no gradient")
        refused(session.send({"w": None}), 422, "no gradient")


@NAMED
@pytest.mark.parametrize(
    "shape", [(), (1,), (3,), (1, 3), (2, 1), (1, 6), (1, 2, 3), (7,), (0,)], ids=str
)
def test_nothing_is_broadcast_or_reshaped(create, encoding, shape):
    session = create(shapes={"w": [2, 3]}, optimizer=SGD)
    with session.unchanged():
        refused(
            session.send({"w": np.ones(shape)}, encoding), 422, "'w'", str(list(shape)), "[2, 3]"
        )


@NAMED
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4)], ids=str)
def test_a_transposed_shape_is_called_that(http, create, encoding, shape):
    session, tensors = create(shapes={"w": shape}), {"w": np.ones(shape).T}
    refused(session.send(tensors, encoding), 422, "'w'", "transposed")
    rows = {"w": Rows(np.arange(2), tensors["w"])}
    refused(session.send(rows, encoding), 422, "'w'", "transposed")
    creation = {"shapes": {"w": shape}, "params": {"w": tensors["w"].tolist()}}
    refused(http.post("/v1/sessions", json=creation), 422, "'w'", "transposed")


@NAMED
@pytest.mark.parametrize("name", ["fc1_weight", "FC1.Weight", "module.fc1.weight", "fc1.weight "])
def test_a_misspelt_tensor_gets_the_nearest_name(create, encoding, name):
    session = create({"fc1.weight": [1], "fc1.bias": [1]})
    with session.unchanged():
        response = session.send({"fc1.bias": [1], name: [1]}, encoding)
        refused(response, 422, repr(name), "did you mean 'fc1.weight'?")
