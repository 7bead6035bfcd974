"""A numbered step is applied exactly once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from pytest import approx

from tests.service.calls import (
    ADAMW,
    ENCODINGS,
    RAW,
    SAFETENSORS,
    Parts,
    Rows,
    Session,
    bits,
    header_fields,
    ok,
    random_tensors,
    refused,
)

MOMENTUM = {"name": "momentum", "lr": 0.1}
ONE = {"w": [1]}


def whole(response):
    return response.status_code, header_fields(response), response.content


def test_only_the_same_gradient_may_use_a_step_again(create, encoding):
    session = create(ONE, optimizer=MOMENTUM)
    first = session.send(ONE, encoding, step=0)
    assert session.read(first)["deltas"]["w"].item() == approx(-0.1)
    with session.unchanged():
        assert whole(session.send(ONE, encoding, step=0)) == whole(first)
        for grads, step in [({"w": [2]}, 0), (ONE, 2), (ONE, 5)]:
            response = session.send(grads, encoding, step=step)
            assert refused(response, 409, f"step {step}", code="step-conflict")["step"] == 1
    assert session.deltas(ONE, encoding, step=1)["w"].item() == approx(-0.19)
    refused(session.send(ONE, encoding, step=0), 409, code="step-conflict")


def test_a_resend_may_come_in_another_encoding(create, dtype):
    session = create(shapes={"w": [20_000]}, dtype=dtype)
    replies = [session.step(session.random(0), encoding, step=0) for encoding in ENCODINGS]
    assert [reply["step"] for reply in replies] == [1, 1, 1]
    assert bits(replies[0]["deltas"]) == bits(replies[1]["deltas"]) == bits(replies[2]["deltas"])


def test_the_same_values_for_another_tensor_are_no_resend(create, encoding):
    session = create({"a": [0], "b": [0]})
    session.step({"a": [1]}, encoding, step=0)
    refused(session.send({"b": [1]}, encoding, step=0), 409, code="step-conflict")


def test_without_a_step_every_call_is_new(create, encoding):
    session = create(ONE, optimizer=MOMENTUM)
    assert [session.step(ONE, encoding)["step"] for _ in range(3)] == [1, 2, 3]


def test_a_resend_is_not_accumulated_twice(create, encoding):
    session = create(ONE, optimizer=MOMENTUM, accumulate=2)
    deltas = [
        session.deltas({"w": [gradient]}, encoding, step=step)["w"].item()
        for step, gradient in [(0, 1), (0, 1), (1, 3), (1, 3)]
    ]
    assert deltas == approx([0, 0, -0.2, -0.2])


def test_a_resend_after_a_patch_or_a_metric_gets_its_first_answer(create, encoding):
    session = create(ONE, optimizer=MOMENTUM)
    first = session.send(ONE, encoding, step=0)
    session.patch(optimizer={"name": "adam", "lr": 5})
    session.metric(1)
    assert whole(session.send(ONE, encoding, step=0)) == whole(first)


def test_a_resend_after_new_params_was_applied_and_gets_them(create, encoding):
    session = create(ONE, optimizer=MOMENTUM)
    session.step(ONE, encoding, step=0)
    ok(session.send_params({"w": [5]}))
    reply = session.step(ONE, encoding, step=0)
    assert (reply["applied"], reply["step"], reply["params"]["w"].tolist()) == (True, 2, [5])


def test_copies_of_a_step_that_race_on_two_replicas_count_once(create, replica):
    session, calm = (create(shapes={"w": [20_000]}) for _ in range(2))
    callers = [session, session.on(replica)] * 2
    with ThreadPoolExecutor(len(callers)) as pool:
        for step in range(8):
            grads = session.random(step)
            sent = [pool.submit(caller.send, grads, RAW, step=step) for caller in callers]
            expected = ok(calm.send(grads, RAW)).content
            assert all(future.result().content == expected for future in sent)
    assert session.state() == calm.state()


@pytest.mark.slow
def test_a_resend_after_a_kill_gets_the_same_reply(second_service, replica):
    params = random_tensors({"w": (300, 2), "b": (2,)}, "float64", 0)
    grads, rows = (
        random_tensors({"w": (300, 2), "b": (2,)}, "float64", 1),
        {"w": Rows([7], np.ones((1, 2)))},
    )
    cases = [
        *((encoding, grads, {}) for encoding in ENCODINGS),
        (SAFETENSORS, rows, {}),
        (RAW, {"b": grads["b"]}, {"wire": "int8"}),
        (RAW, grads, {"accumulate": 2}),
        (RAW, grads, {"accumulate": 3}),
    ]
    before = []
    for encoding, sent, settings in cases:
        session = Session.create(replica, params, optimizer=ADAMW, **settings)
        session.step(sent, encoding, step=0)
        before.append((session, whole(session.send(sent, encoding, step=1)), session.checkpoint()))
    parts = Parts(Session.create(replica, params), grads, 256, step=0)
    parts.put_all()
    committed = whole(ok(parts.commit()))

    second_service.restart()
    for (encoding, sent, _), (session, reply, checkpoint) in zip(cases, before, strict=True):
        assert whole(ok(session.send(sent, encoding, step=1))) == reply
        refused(session.send(params, encoding, step=1), 409, code="step-conflict")
        assert session.checkpoint() == checkpoint
    assert whole(parts.commit()) == committed
