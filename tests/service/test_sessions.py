"""Creating, joining, showing, listing, changing, forking and deleting sessions."""

import time

import pytest
from pytest import approx

from tests.service.calls import ADAMW, RAW, SGD, Session, bits, new_id, ok, refused

W = {"w": [1.0, 2.0]}
BAD_SETTINGS = [
    ({"optimizer": "adan"}, ["'adan'", "'adam'"]),
    ({"optimizer": {"name": "adam", "weight_decy": 0.1}}, ["'weight_decy'", "'weight_decay'"]),
    ({"optimizer": {"name": "adam", "weight_decy": None}}, ["'weight_decy'", "'weight_decay'"]),
    ({"optimizer": {"name": "adam", "betas": [0.9, 1]}}, ["betas", "less than 1"]),
    ({"optimizer": {"name": "sgd", "lr": -1}}, ["lr", "-1"]),
    ({"optimizer": {"name": "sgd", "lr": "NaN"}}, ["lr", "finite"]),
    ({"optimizer": {"name": "sgd", "lr": True}}, ["lr", "number"]),
    ({"optimiser": "sgd"}, ["'optimizer'"]),
    ({"lr": 0.01}, ["lr", '"optimizer"']),
    ({"schedule": "cosin"}, ["'cosine'"]),
    ({"schedule": "cosine"}, ["total_steps"]),
    ({"schedule": {"name": "piecewise", "boundaries": [1], "values": [1]}}, ["values"]),
    ({"groups": [{"lr": 1}]}, ["groups", "match"]),
    ({"groups": [{"match": ["w"], "lr": -1}]}, ["groups", "lr"]),
    ({"groups": [{"match": ["w"], "weight_decy": 0}]}, ["groups", "'weight_decay'"]),
    ({"groups": [{"match": ["w"], "average": True, "lr": 1}]}, ["groups", "average"]),
    ({"clip": {"norm": -1}}, ["clip", "norm"]),
    ({"clip": {"value": 0}}, ["clip", "value"]),
    ({"clip": {"norm": "Infinity"}}, ["clip", "norm"]),
    ({"clip": 1.0}, ["clip", "norm"]),
    ({"accumulate": 0}, ["accumulate"]),
    ({"accumulate": 2.5}, ["accumulate"]),
    ({"reduce": "meen"}, ["reduce", "'mean'"]),
    ({"ema": 1}, ["ema"]),
    ({"wire": "int3"}, ["wire", "'int8'"]),
    ({"ttl_seconds": 0}, ["ttl_seconds"]),
]


def post(http, **body):
    return http.post("/v1/sessions", json=body)


def test_a_new_session_shows_every_default(http):
    began = time.time()
    shown = ok(post(http, params={"w": [[1, 2, 3], [4, 5, 6]], "b": 0}), 201).json()
    assert shown == Session(http, shown).show()
    assert len(shown["id"]) >= 22
    assert began <= shown["created_at"] == shown["updated_at"] <= time.time()
    assert shown["layout"] == [
        {"name": "w", "shape": [2, 3], "offset": 0},
        {"name": "b", "shape": [], "offset": 6},
    ]
    adam = {"name": "adam", "lr": 0.001, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0}
    assert shown["optimizer"].items() >= adam.items()
    expected = {
        "schedule": {"name": "constant", "warmup_steps": 0},
        "dtype": "float64",
        "groups": [],
        "accumulate": 1,
        "reduce": "mean",
        "parameters": 7,
        "step": 0,
        "updates": 0,
        "lr": 0.001,
        "ordered": False,
        "has_params": True,
        "previews": True,
    }
    expected |= dict.fromkeys(["clip", "ema", "workers", "wire", "ttl_seconds", "roster", "loss"])
    assert {key: shown[key] for key in expected} == expected


def test_shapes_give_flat_params_their_form_and_order(create):
    shapes = [{"name": "b", "shape": [1]}, {"name": "w", "shape": [2, 2]}]
    session = create({"w": [1, 2, 3, 4], "b": [5]}, shapes=shapes)
    assert session.created["ordered"]
    assert list(session.shapes) == ["b", "w"]
    assert session.params(RAW)["w"].tolist() == [[1, 2], [3, 4]]


def test_what_a_session_shows_makes_its_twin(create):
    groups = [{"match": ["w"], "name": "sgd", "momentum": 0.5}]
    shown = create(W, groups=groups, schedule="plateau", clip={"norm": 2}, ema=0.5).created
    keys = ["optimizer", "schedule", "groups", "clip", "ema", "accumulate", "reduce", "dtype"]
    settings = {key: shown[key] for key in keys}
    assert create(shapes=shown["layout"], **settings).created.items() >= settings.items()


@pytest.mark.parametrize(("settings", "mentions"), BAD_SETTINGS, ids=str)
def test_a_bad_setting_is_refused_by_create_patch_and_fork(http, create, settings, mentions):
    session, id = create(W, optimizer=SGD), new_id()
    with session.unchanged():
        refused(post(http, id=id, params=W, **settings), 422, *mentions, code="invalid")
        refused(session.request("PATCH", json=settings), 422, *mentions)
        refused(session.request("POST", "/fork", json={"id": id, **settings}), 422, *mentions)
    refused(http.get(f"/v1/sessions/{id}"), 404, id, code="not-found")
    assert session.deltas({"w": [1, 1]})["w"].tolist() == [-0.1, -0.1]


@pytest.mark.parametrize(
    ("body", "mentions"),
    [
        ({}, ["params", "shapes"]),
        ({"param": W}, ["'param'", "'params'"]),
        ({"params": W, "ID": "demo"}, ["'ID'", "'id'"]),
        ({"params": [1, 2]}, ["params", "names"]),
        ({"params": {"w": None}}, ["'w'"]),
        ({"params": {"w": [[1], [2, 3]]}}, ["'w'", "ragged"]),
        ({"params": {"layer": W}}, ["'layer'", "dots"]),
        ({"params": W, "shapes": {"w": [3]}}, ["'w'", "[2]", "[3]"]),
        ({"params": W, "shapes": {"w": [2], "b": [1]}}, ["'b'"]),
        ({"params": W, "dtype": "float16"}, ["dtype", "'float32'"]),
        ({"params": {"": [1]}}, ["name"]),
        ({"params": {"__metadata__": [1]}}, ["'__metadata__'"]),
        ({"shapes": {"w": [-1, 3]}}, ["shape", "-1"]),
        ({"shapes": [{"name": "w", "shape": [1]}] * 2}, ["'w'", "twice"]),
        ({"shapes": {"w": [4097]}, "optimizer": "newton"}, ["4,096", "n²"]),
        *(
            ({"params": W, "id": id}, ["id"])
            for id in ("", "a b", "a/b", "..", "{a}", "a\n", "a" * 129)
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_creation_that_cannot_be_served(http, body, mentions):
    refused(post(http, **body), 422, *mentions)


def test_a_joiner_repeats_the_creation_and_changes_nothing(http, create):
    groups = [{"match": ["b"], "name": "sgd", "lr": 1}]
    session = create({"w": [1, 2], "b": [3]}, optimizer="adam", groups=groups)
    session.step({"w": [1, 1]})
    session.patch(optimizer={"lr": 0.5})
    respelt = {
        "params": {"b": [0], "w": [0, 0]},
        "optimizer": {"name": "Adam", "lr": "1e-3"},
        "groups": [{"match": "b", "name": "SGD", "lr": "1.0"}],
        "dtype": "float64",
    }
    with session.unchanged():
        assert ok(post(http, id=session.id, **respelt)).json() == session.show()


@pytest.mark.parametrize(
    ("change", "mention"),
    [
        ({"optimizer": {"name": "sgd", "lr": 0.2}}, "optimizer.lr"),
        ({"optimizer": "adam"}, "optimizer"),
        ({"clip": {"norm": 1}}, "clip"),
        ({"dtype": "float32"}, "dtype"),
        ({"shapes": {"a": [1], "b": [2]}}, "'b'"),
        ({"shapes": {"a": [1]}}, "'b'"),
        ({"shapes": [{"name": name, "shape": [1]} for name in "ba"]}, "order"),
    ],
    ids=str,
)
def test_another_creation_cannot_take_an_id(http, create, change, mention):
    body = {"shapes": [{"name": name, "shape": [1]} for name in "ab"], "optimizer": SGD}
    session = create(**body)
    with session.unchanged():
        refused(post(http, id=session.id, **body | change), 409, mention, code="conflict")


def test_the_list_comes_in_pages_by_id(http, create):
    prefix = new_id()
    sessions = {n: create(W, id=f"{prefix}-{n}", optimizer=SGD) for n in (3, 0, 4, 1, 2)}
    for loss in (2.0, 0.5):
        sessions[1].step({"w": [1, 1]}, loss=loss)
    sessions[1].patch(optimizer="adam")
    ok(sessions[3].request("DELETE"), 204)

    def page(after):
        return ok(http.get("/v1/sessions", params={"after": after, "limit": 2})).json()

    first = page(prefix)
    listed = first["sessions"] + page(first["next"])["sessions"]
    assert [entry["id"] for entry in listed] == [f"{prefix}-{n}" for n in (0, 1, 2, 4)]
    assert listed[1].pop("steps_per_second") > 0
    assert listed[1].items() <= (sessions[1].show() | {"optimizer": "adam"}).items()
    assert (listed[1]["step"], listed[1]["loss"], listed[1]["parameters"]) == (2, 0.5, 2)
    assert page("z" * 128) == {"sessions": [], "next": None}
    refused(http.get("/v1/sessions?limit=0"), 422, "limit")


def test_patch_merges_objects_replaces_lists_and_resets_nulls(create):
    groups = [{"match": ["a"], "lr": 1}, {"match": ["w"], "lr": 2}]
    optimizer = {"name": "adam", "lr": 0.1, "eps": 0.5, "weight_decay": 0.3}
    session = create(
        {"a": [1], **W}, optimizer=optimizer, groups=groups, clip={"value": 3}, ema=0.5
    )
    shown = session.patch(
        optimizer={"lr": 0.01, "eps": None}, groups=groups[1:], clip={"norm": 4}, ema=None
    )
    assert shown == session.show()
    assert shown["optimizer"].items() >= (optimizer | {"lr": 0.01, "eps": 1e-8}).items()
    assert [group["match"] for group in shown["groups"]] == [["w"]]
    assert (shown["clip"], shown["ema"], shown["lr"]) == ({"value": 3, "norm": 4}, None, 0.01)
    assert (shown["step"], shown["stamp"]) == (0, session.created["stamp"])


def test_another_optimizer_starts_from_its_own_defaults_and_fresh_state(create):
    session = create(W, optimizer=ADAMW)
    session.step({"w": [5, 5]})
    assert (
        session.patch(optimizer={"name": "momentum", "lr": 0.1})["optimizer"]["weight_decay"] == 0
    )
    assert session.deltas({"w": [1, 2]})["w"].tolist() == approx([-0.1, -0.2])


def test_setting_lr_clears_a_plateaus_cuts_and_other_changes_keep_them(create):
    session = create(W, optimizer=SGD, schedule={"name": "plateau", "patience": 0})
    assert [session.metric(1)["lr"] for _ in range(2)] == approx([0.1, 0.01])
    assert session.patch(clip={"norm": 1}, optimizer={"momentum": 0.5})["lr"] == approx(0.01)
    assert session.patch(optimizer={"lr": 0.1})["lr"] == 0.1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("dtype", "float32"),
        ("shapes", {"w": [3]}),
        ("params", W),
        ("id", "other"),
        ("wire", "int8"),
        ("workers", {"mode": "async"}),
    ],
)
def test_patch_leaves_alone_what_callers_rely_on(create, key, value):
    session = create(W)
    with session.unchanged():
        refused(session.request("PATCH", json={key: value}), 422, key)


def test_a_fork_goes_on_from_the_same_bits_by_itself(create, dtype):
    schedule = {"name": "exponential", "steps": 3}
    session = create(W, dtype=dtype, optimizer=ADAMW, schedule=schedule, accumulate=2, ema=0.5)
    for step in range(3):
        session.step(session.random(step), loss=step)
    with session.unchanged():
        fork = session.fork()
        assert fork.history() == session.history()
        ahead = [fork.deltas(fork.random(step), step=step) for step in range(3, 7)]
    for step, deltas in enumerate(ahead, 3):
        assert bits(session.deltas(session.random(step), step=step)) == bits(deltas)
    assert fork.state() == session.state()


def test_a_fork_with_changes_is_a_fork_and_a_patch(create):
    session, id = create(W, optimizer=ADAMW), new_id()
    session.step(session.random(0))
    changes = {"optimizer": {"lr": 0.5}, "clip": {"value": 0.1}}
    fork = session.fork(id=id, **changes)
    session.patch(**changes)
    assert fork.id == id
    assert bits(fork.deltas(fork.random(1))) == bits(session.deltas(session.random(1)))


def test_a_fork_may_change_the_wire_and_the_workers(create):
    shown = create(W).fork(wire="int8", workers={"mode": "async"}).show()
    assert (shown["wire"], shown["mode"]) == ("int8", "async")


def test_a_fork_cannot_overwrite_a_session(create):
    session, other = create(W), create(W, optimizer=SGD)
    for target in (session, other):
        with target.unchanged():
            refused(session.request("POST", "/fork", json={"id": target.id}), 409, target.id)


def test_a_deleted_id_starts_afresh(create):
    old = create(W, optimizer={"name": "momentum", "lr": 0.1})
    reply = old.step({"w": [1, 1]}, step=0)
    assert ok(old.request("DELETE"), 204).content == b""
    refused(old.send({"w": [1, 1]}, step=1), 404, old.id)
    new = create(W, id=old.id, optimizer={"name": "momentum", "lr": 0.1})
    assert new.deltas({"w": [2, 2]}, step=0)["w"].tolist() == [-0.2, -0.2]
    refused(new.send({"w": [1, 1]}, step=1, stamp=reply["stamp"]), 409, code="lost-data")
