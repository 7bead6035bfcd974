"""What shards cannot do, and bad input, is refused with its cause and changes nothing."""

import math

import numpy as np
import pytest
import safetensors.numpy

from gradwire import Client, Invalid, Rows
from tests.service.calls import RAW, SAFETENSORS, Parts, bits, new_id, ok, refused

SHAPES = {"bias": (5,), "table": (40, 30), "scale": (), "last": (300,)}
LISTED = [{"name": name, "shape": shape} for name, shape in SHAPES.items()]
NOT_COUNTS = [0, -1, True, False, 1e9, 257, 2.5, "four", "", [2, 3]]


@pytest.fixture
def session(create):
    session = create(shapes=LISTED, shards=3, dtype="float32")
    ok(session.send_params(session.random(0), RAW))
    return session


def slice_put(session, shard, body, upload="u", **query):
    query = {"step": 0, "part_size": 2048, "shard": shard, **query}
    kind = {"content-type": SAFETENSORS if query.get("rows") else RAW}
    return session.request("PUT", f"/parts/{upload}/0", params=query, content=body, headers=kind)


def commit(session, replicas, **query):
    query = {"step": 0, "part_size": 2048, "upload": "u", "replicas": replicas, **query}
    return session.request("POST", "/step", params=query)


def sizes(session):
    return [each["stop"] - each["start"] for each in session.created["slices"]]


@pytest.mark.parametrize(
    ("given", "count"), [(4, 4), ("4", 4), (4.0, 4), ([4], 4), ("4.0", 4), (None, 1), ([], 1)]
)
def test_a_count_is_taken_as_other_languages_write_it(create, given, count):
    shown = create(shapes=LISTED, shards=given).created
    assert (shown["shards"], len(shown.get("slices") or [0])) == (count, count)


@pytest.mark.parametrize("given", NOT_COUNTS, ids=repr)
def test_anything_else_is_refused_wherever_it_is_given(http, session, given):
    refused(http.post("/v1/sessions", json={"shapes": LISTED, "shards": given}), 422, "shards")
    refused(session.request("POST", "/fork", json={"shards": given}), 422, "shards")
    path, file = f"/v1/sessions/{new_id()}/checkpoint", session.checkpoint()
    refused(http.put(path, params={"shards": str(given)}, content=file), 422, "shards")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"optimizer": "lbfgs"}, "lbfgs"),
        ({"optimizer": "newton"}, "newton"),
        ({"optimizer": "prodigy"}, "prodigy"),
        ({"groups": [{"match": ["bias"], "name": "prodigy"}]}, "prodigy"),
        ({"reduce": "krum", "accumulate": 5}, "krum"),
        ({"stop": {"gtol": 0.1}}, "stop"),
    ],
)
def test_what_needs_the_whole_model_is_refused(http, create, session, settings, cause):
    words = "shards", cause, "whole model"
    body = {"shapes": LISTED, "shards": 2, **settings}
    refused(http.post("/v1/sessions", json=body), 422, *words)
    with session.unchanged():
        refused(session.request("PATCH", json=settings), 422, *words)
        refused(session.request("POST", "/fork", json=settings), 422, *words)
    whole = session.fork(shards=1, **settings)
    path = f"/v1/sessions/{new_id()}/checkpoint?shards=2"
    refused(http.put(path, content=whole.checkpoint()), 422, *words)
    refused(session.send_checkpoint(whole.checkpoint()), 422, *words)


def test_a_rule_that_needs_a_cut_tensor_whole_takes_a_fork(session):
    refused(session.request("PATCH", json={"optimizer": "muon"}), 422, "muon", "table", "fork")
    cuts = {each["start"] for each in session.fork(optimizer="muon").created["slices"]}
    assert not any(5 < cut < 1205 for cut in cuts)


def test_a_live_session_keeps_its_shards(http, create, session):
    with session.unchanged():
        refused(session.request("PATCH", json={"shards": 2}), 422, "shards", "Fork")
        refused(create(shapes=LISTED).request("PATCH", json={"shards": 2}), 422, "shards", "Fork")
        path, file = "/checkpoint?replace=true&shards=2", session.checkpoint()
        refused(session.request("PUT", path, content=file), 409, "shards: 3")
        again = {"id": session.id, "shapes": LISTED, "dtype": "float32"}
        refused(http.post("/v1/sessions", json=again), 409, "shards")
        ok(http.post("/v1/sessions", json=again | {"shards": 3}))
    assert session.patch(shards=3)["slices"] == session.created["slices"]


@pytest.mark.parametrize(("shapes", "count"), [({"w": []}, 1), ({"w": [3], "none": [0]}, 3)])
def test_a_tiny_model_gets_the_slices_that_it_has_room_for(create, shapes, count):
    sharded, plain = (create(shapes=shapes, shards=shards) for shards in (256, 1))
    assert len(sharded.created["slices"]) == count
    assert bits(sharded.deltas(plain.random(0))) == bits(plain.deltas(plain.random(0)))


@pytest.mark.parametrize("shard", [3, -1, 256, "x", "", 1.5])
def test_a_shard_that_does_not_exist(session, shard):
    refused(slice_put(session, shard, b""), 422, "shard")
    query = {"step": 0, "part_size": 256, "shard": shard}
    refused(session.request("GET", "/deltas/0", params=query), 422, "shard")
    refused(session.request("GET", f"/shards/{shard or 'x'}"), 422, "shard")


def test_a_session_without_shards_has_no_slices(create):
    plain = create(shapes=LISTED, dtype="float32")
    refused(slice_put(plain, 0, b""), 422, "no shards")
    refused(plain.request("GET", "/shards/0"), 422, "no shards")
    refused(commit(plain, ""), 422, "no shards")


def test_fields_in_the_wrong_place(session):
    grads = session.random(1)
    with session.unchanged():
        refused(session.send(grads, RAW, shard=0), 422, "shard")
        refused(session.send(grads, RAW, replicas=",,"), 422, "replicas")
        refused(session.send(grads, RAW, rows=True), 422, "rows")
        refused(session.send(grads, RAW, parts=2), 422, "parts")
        refused(Parts(session, grads, 2048, step=0, rows=True).put(0), 422, "rows")
        for parts in (0, 2, -1, "x"):
            refused(slice_put(session, 0, bytes(4 * sizes(session)[0]), parts=parts), 422, "part")
        refused(slice_put(session, 0, bytes(4 * sizes(session)[0] - 4)), 422, "bytes")
        refused(session.request("GET", "/shards/0?of=state"), 422, "of")


def test_a_commit_needs_every_slice_but_not_its_replica(session, replica):
    def put(shard):
        return slice_put(session.on(replica), shard, np.ones(sizes(session)[shard], "f").tobytes())

    address = put(0).headers["gradwire-replica"]
    with session.unchanged():
        for replicas in ("", ",", ",,,", "A,B,C", "http://a,,"):
            refused(commit(session, replicas), 422, "replicas")
        refused(commit(session, ",".join([address] * 3)), 409, code="parts-missing")
    assert put(1).is_success and put(2).is_success
    reply = ok(commit(session, ",".join([address] * 3)))
    assert float(reply.headers["gradwire-grad-norm"]) == math.sqrt(sum(sizes(session)))


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({}, "values"),
        ({"values": np.ones(3, "f")}, "values"),
        ({"rows.1": np.array([0])}, "values"),
        ({"values": np.ones(35, "f"), "rows.9": np.array([0])}, "rows.9"),
        ({"values": np.ones(35, "f"), "rows.2": np.array([0])}, "rows.2"),
        ({"values": np.ones(35, "f"), "table": np.array([0])}, "table"),
        *(
            ({"values": np.ones(65, "f"), "rows.1": np.array(rows)}, "rising")
            for rows in ([1, 0], [0, 0], [-1, 0], [0, 40], [0.0, 1.0], [[0, 1]])
        ),
    ],
)
def test_a_malformed_slice_file(session, entries, cause):
    refused(slice_put(session, 0, safetensors.numpy.save(entries), rows=True), 422, cause)


def test_slice_files_that_disagree(session):
    """The first has rows of the table, and the others have all of their share of it."""
    files = [{"values": np.ones(size, "f")} for size in sizes(session)]
    files[0] = {"values": np.ones(35, "f"), "rows.1": np.array([0])}
    refused(slice_put(session, 0, b"not a file", rows=True), 400, "safetensors")
    for shard, entries in enumerate(files):
        ok(slice_put(session, shard, safetensors.numpy.save(entries), rows=True), 204)
    with session.unchanged():
        refused(commit(session, ",,", rows=True), 422, "rows")


@pytest.mark.parametrize("parts", [None, True, False])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("value", [math.nan, 1e30])
def test_a_bad_gradient_names_the_same_tensor_and_loses_nothing(urls, parts, is_sparse, value):
    """The square of 1e30 would overflow Adam's state."""
    params = {name: np.ones(shape, "f") for name, shape in SHAPES.items()}
    bad = {name: array.copy() for name, array in params.items()}
    bad["table"][30, 7] = bad["last"][299] = value
    if is_sparse:
        bad["table"] = Rows(np.array([2, 30]), bad["table"][[2, 30]])
    seen = []
    with Client(urls, parts=parts, patience=0) as client:
        for shards in (1, 4):
            session = client.create(params, shards=shards)
            first, before = bits(session.step(params)), session.checkpoint()
            with pytest.raises(Invalid, match="table") as error:
                session.step(bad)
            assert session.checkpoint() == before
            seen.append((first, error.value.detail, bits(session.step(params))))
            session.delete()
    assert seen[0] == seen[1]


def test_a_commit_of_slices_can_be_sent_again_for_the_whole_result(http):
    """Its `part_size` suits a slice, and would make too many parts of the whole."""
    size, shapes = 2 * 256 * 2100, [{"name": "w", "shape": [2 * 256 * 2100]}]
    creation = {"shapes": shapes, "dtype": "float32", "optimizer": "sgd", "shards": 2}
    shown = http.post("/v1/sessions", json=creation).json()
    path, query = f"/v1/sessions/{shown['id']}", "step=0&part_size=256&lr=1"
    for shard, span in enumerate(shown["slices"]):
        values = np.ones(span["stop"] - span["start"], np.float32)
        fields = f"{query}&shard={shard}&parts={len(values) // 256}"
        http.put(f"{path}/parts/u/0?{fields}", content=values.tobytes()).raise_for_status()
    first = http.post(f"{path}/step?{query}&upload=u&replicas=,")
    again = http.post(f"{path}/step?{query}&upload=u")
    http.delete(path)
    assert (first.headers["gradwire-body"], again.headers["gradwire-step"]) == ("slices", "1")
    assert again.content == np.full(size, -1, np.float32).tobytes()
