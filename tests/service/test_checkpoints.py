"""A whole session as one file that the safetensors library reads and writes."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from pytest import approx

from gradwire.protocol.layout import Layout
from gradwire_service.optim import RULES, Optimizer
from gradwire_service.optim.state_layouts import state_layouts
from tests.service.calls import (
    ADAMW,
    RAW,
    SAFETENSORS,
    SGD,
    Rows,
    Session,
    bits,
    new_id,
    ok,
    open_file,
    random_tensors,
    refused,
)

SHAPES = {"fc/weight": (3, 2), "bias": (2,), "scale": (), "empty": (0, 2)}
FORMAT = {"gradwire_format": "1"}


@pytest.fixture
def running(create):
    def running(shapes=SHAPES, dtype="float64", **settings):
        params = random_tensors(shapes, dtype, 0)
        session = create(params, dtype=dtype, **{"optimizer": ADAMW} | settings)
        for step in range(3):
            session.step(session.random(step + 1), RAW, loss=1 / (step + 1))
        return session

    return running


def rewritten(file, tensors={}, **metadata):  # noqa: B006
    """The file with some entries changed, or with None left out."""
    changed = (old | new for old, new in zip(open_file(file), (tensors, metadata), strict=True))
    arrays, notes = ({k: v for k, v in entries.items() if v is not None} for entries in changed)
    return safetensors.numpy.save(arrays, notes)


def test_the_library_finds_torchs_state_in_it(running, dtype, tmp_path):
    session = running(dtype=dtype)
    weights = {name: torch.tensor(array) for name, array in session.random(0).items()}
    oracle = torch.optim.AdamW(weights.values(), lr=0.01, weight_decay=0.1)
    for step in range(3):
        for name, grad in session.random(step + 1).items():
            weights[name].grad = torch.tensor(grad)
        oracle.step()
    expected = {f"params/{name}": weight for name, weight in weights.items()}
    for name, weight in weights.items():
        expected |= {f"state/{slot}/{name}": value for slot, value in oracle.state[weight].items()}

    response = ok(session.request("GET", "/checkpoint"))
    assert response.headers["content-type"] == SAFETENSORS
    (path := tmp_path / "run.safetensors").write_bytes(response.content)
    with safetensors.safe_open(path, "np") as file:
        assert set(file.keys()) == expected.keys()
        for name, tensor in expected.items():
            assert file.get_tensor(name) == approx(tensor.numpy(), rel=1e-5), name
        assert file.metadata().items() >= FORMAT.items()
        settings = json.loads(file.metadata()["settings"])
    assert (settings["dtype"], settings["optimizer"]) == (dtype, session.created["optimizer"])


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float32", "ema": 0.5, "clip": {"norm": 1}},
        {"accumulate": 2, "schedule": {"name": "cosine", "total_steps": 9}},
        {"schedule": {"name": "plateau", "every": 2, "patience": 0}},
        {"schedule": {"name": "hunt", "probe_steps": 5}},
        {"wire": "int8", "optimizer": "nesterov"},
        {"groups": [{"match": ["fc/*"], "name": "adafactor", "beta2_decay": -1}]},
    ],
    ids=str,
)
def test_an_imported_session_goes_on_from_the_same_bits(http, running, settings):
    session = running(**settings)
    imported = Session.restore(http, rewritten(session.checkpoint()))
    assert imported.history() == session.history()
    for twin in (session, imported):
        for step in range(3, 9):
            twin.step(session.random(step + 1), RAW, step=step, loss=step)
    assert imported.state() == session.state()
    assert bits(imported.params(view="eval")) == bits(session.params(view="eval"))


def test_pending_rows_go_with_it(http, create):
    session = create({"w": np.zeros((3, 1))}, optimizer=SGD, accumulate=2)
    session.step({"w": Rows([2], [[4]])})
    rows = Session.restore(http, session.checkpoint()).deltas({"w": Rows([0], [[2]])})["w"]
    assert (rows.indices.tolist(), rows.values.tolist()) == ([0, 2], [[-0.1], [-0.2]])


def test_a_session_without_params_exports_its_moments(http, create):
    session = create(shapes={"w": [1]}, optimizer={"name": "momentum", "lr": 0.1})
    session.step({"w": [1]})
    assert not any(name.startswith("params/") for name in session.state())
    imported = Session.restore(http, session.checkpoint())
    assert not imported.created["has_params"]
    assert imported.deltas({"w": [1]}, step=1)["w"].item() == approx(-0.19)


def test_a_file_can_be_written_from_nothing(http):
    settings = {"shapes": {"a": [1], "b": [1]}, "optimizer": SGD | {"momentum": 0.5}}
    tensors = {
        "params/a": np.array([1], np.float16),
        "params/b": np.array([2], np.float32),
        "state/momentum_buffer/a": np.array([4.0]),
        "state/step/a": np.array(7.0, np.float32),
    }
    file = safetensors.numpy.save(tensors, FORMAT | {"settings": json.dumps(settings)})
    session = Session.restore(http, file)
    session.step({"a": [1], "b": [1]}, step=0)
    assert session.params() == {"a": approx([0.7]), "b": approx([1.9])}


def test_restoring_over_a_session_must_be_asked_for(running):
    session = running()
    with session.unchanged():
        refused(
            session.request("PUT", "/checkpoint", content=session.checkpoint()), 409, "replace=true"
        )


def test_a_restore_rewinds_all_but_the_step(running, encoding):
    session = running(schedule={"name": "exponential", "steps": 2})
    file, params, lr = session.checkpoint(), session.params(), session.show()["lr"]
    ahead = session.step(session.random(4), encoding, step=3)
    session.patch(optimizer="sgd")
    shown = ok(session.send_checkpoint(file)).json()
    assert shown == session.show()
    assert (shown["step"], shown["updates"], shown["lr"]) == (5, 3, lr)
    late = session.step(session.random(5), encoding, step=4, stamp=ahead["stamp"])
    assert (late["applied"], bits(late["params"])) == (False, bits(params))
    again = session.deltas(session.random(4), encoding, step=5, stamp=late["stamp"])
    assert bits(again) == bits(ahead["deltas"])


def test_replace_creates_a_session_that_is_gone(running):
    session = running()
    file, state = session.checkpoint(), session.state()
    ok(session.request("DELETE"), 204)
    assert ok(session.send_checkpoint(file), 201).json()["step"] == 3
    assert session.state() == state


def test_restores_that_race_to_create_a_session_all_succeed(running):
    session = running({"w": (600_000,)})
    file = session.checkpoint()
    ok(session.request("DELETE"), 204)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(session.send_checkpoint, [file] * 4))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 200, 201]


def test_tensors_are_matched_by_name_and_the_session_keeps_its_order(running):
    source, target = (running(dict.fromkeys(names, (2,)), accumulate=2) for names in ("ab", "ba"))
    ok(target.send_checkpoint(source.checkpoint()))
    assert [tensor["name"] for tensor in target.show()["layout"]] == ["b", "a"]
    grads = source.random(9)
    assert bits(target.deltas(grads, RAW)) == bits(source.deltas(grads, RAW))


@pytest.mark.parametrize(
    ("other", "mention"),
    [
        ({"shapes": SHAPES | {"fc/weight": (2, 3)}}, "'fc/weight'"),
        ({"shapes": SHAPES | {"extra": (1,)}}, "'extra'"),
        ({"shapes": {"bias": (2,)}}, "'fc/weight'"),
        ({"dtype": "float32"}, "dtype"),
        ({"wire": "int8"}, "wire"),
    ],
)
def test_a_file_of_another_kind_of_session_is_not_restored(running, other, mention):
    session = running()
    with session.unchanged():
        refused(session.send_checkpoint(running(**other).checkpoint()), 409, mention)


def assert_refused_everywhere(session, file, status, *mentions):
    path = f"/v1/sessions/{new_id()}"
    with session.unchanged():
        refused(session.send_checkpoint(file), status, *mentions)
    refused(session.http.put(f"{path}/checkpoint", content=file), status, *mentions)
    refused(session.http.get(path), 404)


@pytest.mark.parametrize("length", [0, 7, 8, 100, -100, -1])
def test_a_truncated_file(running, length):
    session = running()
    assert_refused_everywhere(session, session.checkpoint()[:length], 400, "truncated")


@pytest.mark.parametrize(
    ("tensors", "metadata", "status", "mentions"),
    [
        ({}, {"gradwire_format": None}, 422, ["not a Gradwire checkpoint", "params"]),
        ({}, {"gradwire_format": "2"}, 409, ["format 2", "newer"]),
        ({}, {"settings": "{"}, 422, ["settings"]),
        ({}, {"settings": None}, 422, ["settings"]),
        ({}, {"settings": '{"shapes":{"w":[1]},"optimizer":"adan"}'}, 422, ["'adan'"]),
        ({}, {"ledger": "[]"}, 422, ["ledger"]),
        ({}, {"ledger": '{"step":-1}'}, 422, ["ledger"]),
        ({}, {"ledger": f'{{"step":{2**64}}}'}, 422, ["ledger"]),
        ({}, {"ledger": '{"window":{"count":1}}'}, 422, ["pending"]),
        ({"params/bias": None}, {}, 422, ["'bias'"]),
        ({"params/bias": np.ones(3)}, {}, 422, ["'bias'", "[3]"]),
        ({"params/bias": np.array([1, np.inf])}, {}, 422, ["'bias'", "finite"]),
        ({"state/exp_avg/fc/weight": np.ones((2, 3))}, {}, 422, ["exp_avg/fc/weight", "[2, 3]"]),
        ({"state/exp_avg/bias": np.array([1, np.nan])}, {}, 422, ["exp_avg/bias", "NaN"]),
        ({"state/exp_avgs/bias": np.ones(2)}, {}, 422, ["'exp_avg/bias'"]),
        ({"state/step/bias": np.array(-1)}, {}, 422, ["step/bias"]),
        ({"state/step/bias": np.array(1.5)}, {}, 422, ["step/bias"]),
        ({"weights/bias": np.ones(2)}, {}, 422, ["'weights/bias'"]),
    ],
)
def test_a_file_that_does_not_add_up(running, tensors, metadata, status, mentions):
    session = running()
    file = rewritten(session.checkpoint(), tensors, **metadata)
    assert_refused_everywhere(session, file, status, *mentions)


@pytest.mark.parametrize("name", RULES)
def test_each_slot_is_cut_into_tensors_as_the_optimizer_cuts_it(name):
    layout = Layout(SHAPES | {"cube": (2, 3, 2), "again": (3, 2)}, "float32")
    rules, group_of = [RULES[name](), RULES["rprop"]()], np.array([0, 0, 0, 0, 0, 1])
    for groups, ema in (group_of, 0.9), (0 * group_of, None):
        optimizer = Optimizer(layout, rules, groups, ema)
        arrays = optimizer.arrays()
        ours = {
            f"{slot}/{tensor}": view.__array_interface__
            for slot, own in state_layouts(layout, rules, groups, ema is not None).items()
            for tensor, view in own.split(arrays[slot]).items()
            if view.size
        }
        named = optimizer.named_arrays()
        assert ours == {key: view.__array_interface__ for key, view in named.items() if view.size}


def test_a_rule_with_points_goes_on_in_a_session_that_has_only_shapes(client):
    session = client.create(shapes={"w": [2]}, optimizer={"name": "schedule_free_adamw", "lr": 0.1})
    for gradient in ([1.0, 2.0], [0.5, -1.0], [2.0, 2.0]):
        session.step({"w": gradient})
    twin = client.restore(session.checkpoint())
    assert (
        twin.step({"w": [1.0, 1.0]})["w"].tobytes()
        == session.step({"w": [1.0, 1.0]})["w"].tobytes()
    )
