"""JSON, raw bytes and safetensors are three spellings of one step."""

import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from tests.service.calls import (
    ADAMW,
    ENCODINGS,
    JSON,
    RAW,
    SAFETENSORS,
    SGD,
    bits,
    follow,
    header_fields,
    ok,
    random_tensors,
    refused,
)

SHAPES = {"w": (3, 4), "scalar": (), "empty": (0, 3), "層/é [0]": (5,), "cube": (2, 1, 2)}
PLAIN = {"name": "sgd", "lr": 1}


def in_chunks(body, size):
    return (body[start : start + size] for start in range(0, len(body), size))


@pytest.mark.parametrize("accept", ENCODINGS)
def test_every_encoding_in_and_out_gives_the_same_bits(create, encoding, accept, dtype):
    params = random_tensors(SHAPES, dtype, 0)
    settings = {"dtype": dtype, "optimizer": ADAMW, "clip": {"norm": 3}}
    session, plain = create(params, **settings), create(params, **settings)
    skips = [(), ("w",), ("scalar", "empty", "cube"), ("w", "scalar", "cube"), ()]
    for step, skipped in enumerate(skips):
        grads = {n: g for n, g in session.random(step + 1).items() if n not in skipped}
        response = session.send(grads, encoding, accept, step=step)
        assert response.headers["content-type"] == accept
        reply, expected = session.read(response), plain.step(grads, step=step)
        params = follow(params, reply)
        assert bits(reply.pop("deltas")) == bits(expected.pop("deltas"))
        assert reply | {"stamp": ""} == expected | {"stamp": ""}
    assert bits(params) == bits(session.params())
    assert session.state() == plain.state()


@pytest.mark.slow
def test_a_body_of_several_megabytes_gives_the_same_bits(create, dtype):
    shapes = {"a": [300_001], "buffer": [1000], "b": [700, 300]}
    settings = {
        "shapes": [{"name": name, "shape": shape} for name, shape in shapes.items()],
        "groups": [{"match": ["buffer"], "average": True}],
        "clip": {"value": 2, "norm": 100},
    }
    raw, named = (create(dtype=dtype, **settings) for _ in range(2))
    for step in range(2):
        grads = raw.random(step)
        ours, theirs = raw.step(grads, RAW), named.step(grads, SAFETENSORS)
        assert bits(ours["deltas"]) == bits(theirs["deltas"])
        assert ours["grad_norm"] == theirs["grad_norm"]


@pytest.mark.parametrize("size", [5, 20_000])
def test_a_chunked_body_is_the_same_body(create, encoding, size):
    session, plain = (create(shapes={"w": [size]}, optimizer=SGD) for _ in range(2))
    tensors, headers = session.random(0), {"content-type": encoding}
    body = in_chunks(session.body("grads", tensors, encoding), size + 2)
    reply = session.read(session.request("POST", "/step", content=body, headers=headers))
    assert bits(reply["deltas"]) == bits(plain.deltas(tensors, RAW))
    body = in_chunks(session.body("params", tensors, encoding), size + 2)
    ok(session.request("PUT", "/params", content=body, headers=headers))
    assert bits(session.params()) == bits(tensors)


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", RAW),
        ("text/html", RAW),
        ("Application/JSON", JSON),
        (f"{JSON}, text/plain, */*", JSON),
        (f"{JSON};q=0.5, {SAFETENSORS};q=0.75", SAFETENSORS),
        (f"{JSON};q=0, */*", RAW),
        (f"{JSON}, {RAW}", RAW),
    ],
)
def test_accept_picks_the_replys_encoding(create, accept, expected):
    assert create({"w": [1]}).send({"w": [1]}, RAW, accept).headers["content-type"] == expected


def test_a_raw_step_in_literal_bytes(create):
    session = create({"a": [0], "b": [0], "c": [0], "d": [0, 0]}, optimizer=PLAIN, dtype="float32")
    three_and_four, headers = bytes.fromhex("00004040 00008040"), {"content-type": RAW}
    response = session.request(
        "POST", "/step?step=0&skip=0-2", content=three_and_four, headers=headers
    )
    assert ok(response).content == bytes.fromhex("000040c0 000080c0")
    expected = {
        "Gradwire-Body": "deltas",
        "Gradwire-Step": "1",
        "Gradwire-Applied": "true",
        "Gradwire-Lr": "1.0",
        "Gradwire-Grad-Norm": "5.0",
        "Gradwire-Skip": "0-2",
    }
    assert {name: response.headers[name] for name in expected} == expected


def test_json_prints_a_float32_as_its_exact_double(create):
    response = create({"w": [0]}, optimizer=PLAIN, dtype="float32").send({"w": [0.1]})
    assert response.json()["deltas"] == {"w": [-0.10000000149011612]}


def test_json_deltas_have_the_form_of_their_gradients(create):
    shapes = {"flat": [2, 3], "nested": [2, 1], "scalar": [], "empty": [0, 3], "absent": [1, 2]}
    grads = {"flat": [1, 2, 3, 4, 5, 6], "nested": [[1], [2]], "scalar": 2, "empty": []}
    assert ok(create(shapes=shapes, optimizer=PLAIN).send(grads)).json()["deltas"] == {
        "flat": [-1, -2, -3, -4, -5, -6],
        "nested": [[-1], [-2]],
        "scalar": -2,
        "empty": [],
        "absent": [[0, 0]],
    }


def test_a_flat_gradient_is_row_major(create, encoding):
    session = create({"w": np.zeros((2, 3))}, optimizer=PLAIN)
    session.step({"w": [1, 2, 3, 4, 5, 6]}, encoding)
    assert session.params()["w"].tolist() == [[-1, -2, -3], [-4, -5, -6]]


def test_a_safetensors_reply_leaves_out_skipped_tensors(create):
    response = create({"a": [0], "b": [0]}).send({"b": [1]}, SAFETENSORS)
    assert safetensors.numpy.load(response.content).keys() == {"b"}
    assert header_fields(response)["body"] == "deltas"


@pytest.mark.parametrize(
    "kind", ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
)
def test_safetensors_may_hold_any_float_type(create, dtype, kind):
    session = create({"w": [0, 0]}, optimizer=PLAIN, dtype=dtype)
    file = safetensors.torch.save({"w": torch.tensor([1.5, -0.25]).to(getattr(torch, kind))})
    response = session.request("POST", "/step", content=file, headers={"content-type": SAFETENSORS})
    assert bits(session.read(response)["deltas"]) == bits({"w": np.array([-1.5, 0.25], dtype)})


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("size", [2, 300_000])
@pytest.mark.parametrize("excess", [-8, -1, 1])
def test_a_raw_body_of_another_length(create, chunked, size, excess):
    session, body = create(shapes={"w": [size]}, optimizer=SGD), bytes(8 * size + excess)
    with session.unchanged():
        for method, route in [("POST", "/step"), ("PUT", "/params")]:
            content = in_chunks(body, 1 << 16) if chunked else body
            response = session.request(
                method, route, content=content, headers={"content-type": RAW}
            )
            refused(response, 422, f"{8 * size:,} bytes", "float64")


def test_a_raw_body_in_the_other_float_type_is_recognised(create):
    session, body = create({"w": [0, 0, 0]}), np.ones(3, np.float32).tobytes()
    response = session.request("POST", "/step", content=body, headers={"content-type": RAW})
    refused(response, 422, "float64", "float32")


@pytest.mark.parametrize("skip", ["2", "1-0", "0-", "a", "-1", "0,,1"])
def test_skip_must_name_places_in_the_layout(create, skip):
    refused(create({"a": [0], "b": [0]}).send({"a": [1], "b": [1]}, RAW, skip=skip), 422, "skip")


def test_what_depends_on_order_needs_shapes_as_a_list(http, create):
    session, tensors = create(shapes={"a": [1], "b": [1]}), {"a": [1], "b": [1]}
    ok(session.send_params(tensors))
    with session.unchanged():
        for response in [
            session.send(tensors, RAW),
            session.send(tensors, JSON, accept=RAW),
            session.send(tensors, hessian=[[1, 0], [0, 1]]),
            session.send_params(tensors, RAW),
            session.request("GET", "/params", headers={"accept": RAW}),
            http.post("/v1/sessions", json={"params": tensors, "optimizer": "newton"}),
        ]:
            refused(response, 422, "order", "shapes as a list")


def test_a_body_under_the_wrong_content_type(create):
    session, grads = create({"w": [0, 0]}), {"w": [0.1, 0.2]}
    raw, file = (session.body("grads", grads, encoding) for encoding in (RAW, SAFETENSORS))
    named = {"content-type": SAFETENSORS}
    with session.unchanged():
        refused(session.request("POST", "/step?step=0", content=raw), 422, "Content-Type")
        for body in (raw, file):
            refused(session.request("POST", "/step", content=body), 400, "Content-Type")
        for body in (raw, json.dumps({"grads": grads}), file[:-1]):
            refused(
                session.request("POST", "/step", content=body, headers=named), 400, "safetensors"
            )


@pytest.mark.parametrize("shape", [(300,), (20, 15), (2, 3, 50), (300, 1), (70_000,)])
@pytest.mark.parametrize("whole_numbers", [[], [0], [7, -(2**40), 2**70, 0]])
def test_long_json_lists_are_read_exactly(create, shape, whole_numbers):
    values = np.random.default_rng(0).normal(size=shape).astype(object)
    values.flat[100 : 100 + len(whole_numbers)] = whole_numbers
    session = create({"w": np.zeros(shape)}, optimizer=PLAIN)
    reply = ok(session.request("POST", "/step", json={"grads": {"w": values.tolist()}})).json()
    assert reply["deltas"]["w"] == (-values.astype(float)).tolist()


@pytest.mark.parametrize(
    ("last_row", "cause"),
    [
        ([0.5] * 19 + [True], "holds true"),
        ([0.5] * 19 + ["12345678"], "the text '12345678'"),  # As long in MessagePack as a float.
        ([0.5] * 19 + [None], "NaN"),
        ([0.5] * 19 + [10**400], "too large for a float"),
        ([0.5] * 19 + [[0.5]], "ragged"),
        ([0.5] * 19, "ragged"),
        ("x" * 20, "ragged"),
    ],
)
def test_a_fault_at_the_end_of_a_long_json_list_is_refused(create, last_row, cause):
    session, grads = create({"w": np.zeros((20, 20))}), {"w": [[0.5] * 20] * 19 + [last_row]}
    response = session.request("POST", "/step", json={"grads": grads})
    assert (response.status_code, cause in response.json()["detail"]) == (422, True)


def test_many_tensors_in_an_order_and_a_choice_that_change_at_each_step(create, dtype):
    random = np.random.default_rng(0)
    shapes = {f"t{n}": tuple(random.integers(0, 9, n % 3).tolist()) for n in range(80)}
    params = random_tensors(shapes, dtype, 0)
    session, plain = (create(params, dtype=dtype, optimizer=ADAMW) for _ in range(2))
    for step, count in enumerate([80, 80, 50, 50, 80]):
        grads = session.random(step + 1)
        grads = {name: grads[name] for name in random.permutation(list(grads))[:count].tolist()}
        ours, theirs = session.step(grads, SAFETENSORS), plain.step(grads, RAW)
        assert bits(ours["deltas"]) == bits(theirs["deltas"])


def test_parameters_come_with_the_step_at_which_they_were_replaced(create, encoding):
    session = create({"w": np.zeros(2)}, wire="int8")

    def position():
        response = ok(session.request("GET", "/params", headers={"Accept": encoding}))
        fields = response.json() if encoding == JSON else header_fields(response)
        return int(fields["step"]), int(fields.get("replaced_at", 0))

    session.step(session.random(1))
    assert position() == (1, 0)
    ok(session.request("PUT", "/params", json={"params": {"w": [1, 2]}}))
    session.step(session.random(2))
    assert position() == (3, 2)
