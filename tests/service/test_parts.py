"""A step in parts has the bits of one raw request, whatever happens between the parts."""

import socket
from http.client import parse_headers
from urllib.parse import urlencode

import numpy as np
import pytest

from tests.service.calls import ADAMW, RAW, Parts, bits, header_fields, ok, random_tensors, refused

SHAPES = {"a": (30, 20), "buffer": (9,), "b": (500,)}
BUFFERS = [{"match": ["buffer"], "average": True}]
SIZE = 256


@pytest.fixture
def twins(create):
    """A session for parts and one for plain requests, each one step into its run."""

    def twins(dtype="float32", **settings):
        params = random_tensors(SHAPES, dtype, 0)
        pair = [create(params, dtype=dtype, **{"optimizer": ADAMW} | settings) for _ in range(2)]
        for session in pair:
            session.step(session.random(1), RAW)
        return *pair, pair[0].random(2)

    return twins


def previews_are_the_deltas(previews, commit):
    bases = {header_fields(response).get("basis") for response in previews}
    return header_fields(commit)["body"] == "previews" and bases == {header_fields(commit)["basis"]}


def assert_same(response, session, plain, grads, **fields):
    assert ok(response).content == ok(expected := plain.send(grads, RAW, **fields)).content
    assert header_fields(response) | {"stamp": ""} == header_fields(expected) | {"stamp": ""}
    assert session.state() == plain.state()


@pytest.mark.parametrize("wire", [None, "bfloat16", "int8"])
@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3, 4), (4, 2, 0, 3, 1), (0, 0, 1, 4, 3, 2, 1, 4)], ids=str
)
def test_previews_are_the_deltas_in_any_order_and_repeated(twins, dtype, wire, order):
    session, plain, grads = twins(dtype, wire=wire, groups=BUFFERS)
    parts = Parts(session, grads, SIZE, step=1)
    with session.unchanged():
        previews = [ok(parts.put(index)) for index in order]
    commit = ok(parts.commit(previewed=True))
    assert previews_are_the_deltas(previews, commit)
    assert (commit.content, header_fields(commit)["step"]) == (b"", 2)
    resent = parts.commit()
    assert_same(resent, session, plain, grads)
    assert b"".join(previews[order.index(index)].content for index in range(5)) == resent.content


@pytest.mark.parametrize(
    "fields", [{"lr": 0.5, "loss": 2}, {"optimizer": {"eps": 0.1}}, {"weight": 49}], ids=str
)
def test_parts_take_skip_and_a_steps_fields(twins, fields):
    session, plain, grads = twins()
    del grads["a"]
    parts = Parts(session, grads, SIZE, step=1, **fields)
    previews = parts.put_all()
    assert previews_are_the_deltas(previews, parts.commit(previewed=True))
    assert_same(resent := parts.commit(), session, plain, grads, **fields)
    assert b"".join(response.content for response in previews) == resent.content


@pytest.mark.parametrize("clip", [{"norm": 3}, {"value": 0.5, "norm": 3}, {"norm": 1000}], ids=str)
def test_with_the_callers_norm_clipped_parts_are_previewed(twins, dtype, clip):
    session, plain, grads = twins(dtype, clip=clip, groups=BUFFERS)
    bound = clip.get("value", np.inf)
    counted = np.concatenate([grads["a"].ravel(), grads["b"]]).astype(float).clip(-bound, bound)
    parts = Parts(session, grads, SIZE, step=1, clip_norm=float(np.linalg.norm(counted)))
    previews = parts.put_all()
    assert previews_are_the_deltas(previews, parts.commit(previewed=True))
    assert_same(resent := parts.commit(), session, plain, grads)
    assert b"".join(response.content for response in previews) == resent.content


def test_a_wrong_norm_costs_only_the_previews(twins):
    session, plain, grads = twins(clip={"norm": 3})
    parts = Parts(session, grads, SIZE, step=1, clip_norm=4)
    assert not previews_are_the_deltas(parts.put_all(), ok(parts.commit(previewed=True)))
    assert_same(parts.commit(), session, plain, grads)


@pytest.mark.parametrize(
    "settings",
    [{"clip": {"norm": 3}}, {"accumulate": 2}, {"accumulate": 3}, {"optimizer": "lamb"}],
    ids=str,
)
def test_parts_work_where_there_can_be_no_previews(twins, settings):
    session, plain, grads = twins(**settings)
    assert session.show()["previews"] == ("clip" in settings)
    parts = Parts(session, grads, SIZE, step=1)
    assert {response.status_code for response in parts.put_all()} == {204}
    assert_same(parts.commit(), session, plain, grads)


@pytest.mark.parametrize("wire", [None, "int8"])
def test_a_resent_commit_inside_a_window_gets_the_same_zeros(twins, wire):
    session, _, grads = twins(accumulate=3, wire=wire)
    del grads["a"]
    (parts := Parts(session, grads, SIZE, step=1)).put_all()
    first, again = (session.read(parts.commit()) for _ in range(2))
    assert bits(first["deltas"]) == bits(again["deltas"])
    assert (first["step"], again["step"]) == (2, 2)


@pytest.mark.parametrize("after", [2, 5])
@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": {"eps": 0.5}},
        {"clip": {"value": 0.1}},
        {"clip": {"norm": 3}, "groups": BUFFERS},
    ],
    ids=str,
)
def test_a_patch_between_the_parts_applies_to_the_whole_step(twins, changes, after):
    session, plain, grads = twins()
    parts = Parts(session, grads, SIZE, step=1)
    previews = [parts.put(index) for index in range(after)]
    for twin in (session, plain):
        twin.patch(**changes)
    previews += [parts.put(index) for index in range(after, 5)]
    assert not previews_are_the_deltas(previews, ok(parts.commit(previewed=True)))
    assert_same(parts.commit(), session, plain, grads)


def test_new_params_between_the_parts_are_handed_to_the_caller(twins):
    session, _, grads = twins()
    (parts := Parts(session, grads, SIZE, step=1)).put_all()
    ok(session.send_params(params := session.random(3)))
    with session.unchanged():
        reply = session.read(parts.commit(previewed=True))
    assert (reply["applied"], bits(reply["params"])) == (False, bits(params))


@pytest.mark.parametrize("same", [True, False])
def test_a_plain_step_that_overtakes_the_parts(twins, same):
    session, _, grads = twins()
    (parts := Parts(session, grads, SIZE, step=1)).put_all()
    first = ok(session.send(grads if same else session.random(3), RAW, step=1))
    with session.unchanged():
        commit = parts.commit()
    if same:
        assert ok(commit).content == first.content
    else:
        assert refused(commit, 409, code="step-conflict")["step"] == 2


@pytest.mark.parametrize("wire", [None, "int8"])
def test_parts_may_reach_different_replicas(twins, replica, wire):
    session, plain, grads = twins(wire=wire)
    parts, both = Parts(session, grads, SIZE, step=1), [session, session.on(replica)]
    previews = [ok(parts.put(index, both[index % 2])) for index in range(5)]
    assert previews_are_the_deltas(previews, ok(parts.commit(both[1], previewed=True)))
    assert_same(resent := parts.commit(both[0]), session, plain, grads)
    assert b"".join(response.content for response in previews) == resent.content


def test_parts_and_their_commit_may_be_pipelined(service, twins):
    session, plain, grads = twins()
    parts = Parts(session, grads, SIZE, step=1)
    path, query = f"/v1/sessions/{session.id}", urlencode(parts.query)
    lines = [f"PUT {path}/parts/{parts.upload}/{index}?{query}" for index in range(5)]
    lines.append(f"POST {path}/step?{query}&upload={parts.upload}")
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        for line, body in zip(lines, [*parts.bodies, b""], strict=True):
            head = f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + body)
        replies = []
        with connection.makefile("rb") as stream:
            for _ in lines:
                assert stream.readline().split()[1] == b"200"
                replies.append(stream.read(int(parse_headers(stream)["content-length"])))
    assert b"".join(replies[:-1]) == replies[-1] == plain.send(grads, RAW).content


def test_parts_that_come_again_after_their_commit_do_not_harm_it(twins, replica):
    session, plain, grads = twins()
    parts = Parts(session, grads, SIZE, step=1)
    for _ in range(2):
        parts.put_all()
        ok(parts.commit())
    parts.put_all()
    ok(Parts(session, grads, SIZE, step=2).put(0))
    plain.step(grads, RAW)
    assert session.on(replica).state() == plain.state()


@pytest.mark.slow
def test_a_missing_part_means_starting_again(twins):
    session, plain, grads = twins()
    parts = Parts(session, grads, SIZE, step=1)
    with session.unchanged():
        for index in (0, 1, 3, 4):
            ok(parts.put(index))
        refused(parts.commit(), 409, "Part 2", "new upload id", code="parts-missing")
    (parts := Parts(session, grads, SIZE, step=1)).put_all()
    assert_same(parts.commit(), session, plain, grads)


def test_a_part_keeps_its_first_values(twins):
    session, plain, grads = twins()
    (parts := Parts(session, grads, SIZE, step=1)).put_all()
    refused(parts.put(1, body=parts.bodies[0]), 409, "Part 1", "other values")
    assert_same(parts.commit(), session, plain, grads)


def test_a_refused_part_can_be_sent_again(twins):
    session, plain, grads = twins()
    parts = Parts(session, grads, SIZE, step=1)
    refused(parts.put(0, body=parts.bodies[4]), 422, "1,024 bytes")
    refused(parts.put(5, body=parts.bodies[4]), 422, "part 5", "0 to 4")
    parts.put_all()
    assert_same(parts.commit(), session, plain, grads)


@pytest.mark.parametrize(
    ("route", "mention"),
    [
        ("a/0?part_size=256", "step"),
        ("a/0?step=0", "part_size"),
        ("a/0?step=0&part_size=300", "256"),
        ("a/0?step=0&part_size=0", "part_size"),
        ("a/0?step=0&part_size=256", "4,096"),
        ("a-b/0?step=0&part_size=512", "upload"),
        ("a/first?step=0&part_size=512", "index"),
    ],
)
def test_a_part_needs_its_place_in_the_step(create, route, mention):
    session = create(shapes={"w": [256 * 4096 + 1]}, dtype="float32", optimizer="sgd")
    refused(session.request("PUT", f"/parts/{route}", content=bytes(1024)), 422, mention)


@pytest.mark.slow
def test_parts_that_straddle_the_stores_chunks(create, replica):
    settings = {"shapes": {"w": [700_001]}, "clip": {"norm": 10}}
    session, plain = create(**settings), create(**settings)
    grads = session.random(0)
    parts = Parts(session, grads, 256 * 1001, step=0)
    for index in (2, 0, 1):
        ok(parts.put(index), 204)
    assert_same(parts.commit(session.on(replica)), session, plain, grads)
