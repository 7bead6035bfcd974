"""Lossy raw bodies: the caller stays on the server's bits, and rounding is made up for."""

import numpy as np
import pytest
from pytest import approx

from tests.service.calls import (
    ADAMW,
    ENCODINGS,
    JSON,
    RAW,
    SAFETENSORS,
    SGD,
    Rows,
    Session,
    bits,
    follow,
    ok,
    random_tensors,
    refused,
)
from tests.service.wires import decode_wire, encode_wire

SHAPES = {"a": (20, 15), "b": (7,), "c": (300,)}
HALVED = {"name": "sgd", "lr": 0.5}


@pytest.fixture(params=["bfloat16", "int8"])
def wire(request):
    return request.param


def test_bfloat16_in_literal_bytes_rounds_ties_to_even(create):
    session = create(
        {"w": [0, 0]}, dtype="float32", wire="bfloat16", optimizer={"name": "sgd", "lr": 1 + 2**-8}
    )
    one_and_two = bytes.fromhex("803f 0040")
    replies = [
        ok(session.request("POST", "/step", content=one_and_two, headers={"content-type": RAW}))
        for _ in range(2)
    ]
    assert replies[0].headers["gradwire-wire"] == "bfloat16"
    assert [reply.content.hex(" ", 2) for reply in replies] == ["80bf 00c0", "81bf 01c0"]


def test_int8_in_literal_bytes(create):
    session = create({"w": [0, 0]}, dtype="float32", wire="int8", optimizer=HALVED)
    block = np.float32(2).tobytes() + bytes([127, 3]) + bytes(254)
    response = ok(session.request("POST", "/step", content=block, headers={"content-type": RAW}))
    assert response.content == np.float32(1).tobytes() + bytes([256 - 127, 256 - 3]) + bytes(254)
    assert session.params()["w"].tolist() == [-127, -3]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_caller_holds_the_servers_bits_whatever_it_sends_and_accepts(
    create, wire, dtype, accumulate
):
    params, random = random_tensors(SHAPES, dtype, 0), np.random.default_rng(0)
    session = create(params, dtype=dtype, wire=wire, optimizer=ADAMW, accumulate=accumulate)
    for step in range(24):
        encoding, accept = random.choice([RAW, RAW, *ENCODINGS], 2)
        grads = session.random(step + 1)
        grads.pop(random.choice([*SHAPES, "none"]), None)
        if encoding != RAW and step % 2:
            grads["a"] = Rows([step % 20], np.ones((1, 15)))
        params = follow(params, session.step(grads, encoding, accept, step=step))
    assert bits(params) == bits(session.params(RAW))


def test_the_sum_of_the_deltas_is_off_by_one_rounding_at_most(create, wire, dtype):
    params = {name: np.zeros(shape) for name, shape in SHAPES.items()}
    session = create(params, dtype=dtype, wire=wire, optimizer=SGD | {"lr": 0.013})
    # Levels that both wires hold exactly, in a gradient whose rounded deltas would drift.
    pattern = np.resize([127, 1, 50, -3, 77], 607)
    grads = dict(zip(SHAPES, np.split(pattern, [300, 307]), strict=True))
    for _ in range(100):
        session.step(grads, RAW)
    moved = np.concatenate([session.params()[name].ravel() for name in SHAPES])
    assert moved == approx(-1.3 * pattern, abs=0.01)


def test_a_delta_too_small_for_its_block_arrives_in_the_end(create):
    groups = [{"match": ["small"], "lr": 0.001}]
    session = create(
        {"large": [0], "small": [0]}, wire="int8", optimizer={"name": "sgd", "lr": 1}, groups=groups
    )
    deltas = [session.deltas({"large": [1], "small": [1]}, RAW)["small"].item() for _ in range(40)]
    assert deltas[0] == 0
    assert sum(deltas) == approx(-0.04, abs=0.5 / 127)


def test_a_lossy_gradient_is_the_gradient_that_it_decodes_to(create, wire, dtype):
    session, exact = (create(shapes={"w": [600]}, dtype=dtype, wire=w) for w in (wire, None))
    grads = session.random(0)
    session.step(grads, RAW)
    exact.step({"w": decode_wire(encode_wire(grads["w"], wire), wire)[:600]}, RAW)
    assert session.state().items() > exact.state().items()


@pytest.mark.parametrize("encoding", [JSON, SAFETENSORS])
def test_named_encodings_stay_exact(create, wire, encoding):
    session = create({"w": [0, 0]}, wire=wire, optimizer=HALVED)
    assert session.deltas({"w": [0.1, 1e-9]}, encoding)["w"].tolist() == [-0.05, -5e-10]


def test_params_in_a_steps_reply_are_exact(create, wire, dtype):
    session = create({"w": [0, 0]}, dtype=dtype, wire=wire)
    session.step(session.random(0), RAW, step=0)
    ok(session.send_params(params := session.random(1), RAW))
    reply = session.step(session.random(2), RAW, step=1)
    assert "wire" not in reply
    assert bits(reply["params"]) == bits(params)


def test_the_carried_error_goes_with_a_fork_a_checkpoint_and_a_replica(http, replica, create, wire):
    session = create(random_tensors(SHAPES, "float64", 0), wire=wire, optimizer=ADAMW)
    session.step(session.random(1), RAW)
    twins = [session.fork(), Session.restore(http, session.checkpoint()), session.on(replica)]
    expected = ok(session.send(session.random(2), RAW, step=1)).content
    assert [twin.send(session.random(2), RAW, step=1).content for twin in twins] == [expected] * 3


def test_a_lossless_body_is_told_the_wire(create, wire):
    session = create({"w": [0, 0]}, wire=wire)
    refused(
        session.request("POST", "/step", content=bytes(16), headers={"content-type": RAW}),
        422,
        wire,
    )


def test_an_int8_scale_that_is_not_finite(create):
    session, block = create({"w": [0]}, wire="int8"), np.float32("inf").tobytes() + bytes(256)
    with session.unchanged():
        refused(
            session.request("POST", "/step", content=block, headers={"content-type": RAW}),
            422,
            "'w'",
        )
