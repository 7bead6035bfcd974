"""Gradients that cover only some rows of a tensor."""

import numpy as np
import pytest
import torch
from pytest import approx

from tests.service.calls import (
    ADAMW,
    JSON,
    RAW,
    SAFETENSORS,
    SGD,
    Rows,
    bits,
    follow,
    ok,
    random_tensors,
    refused,
)

pytestmark = pytest.mark.parametrize("encoding", [JSON, SAFETENSORS], ids=["json", "safetensors"])


def listed(rows):
    return rows.indices.tolist(), approx(rows.values.ravel().tolist())


def test_repeated_indices_are_summed_before_the_rule(create, encoding):
    session = create({"w": [[1], [1]]}, optimizer={"name": "adagrad", "lr": 0.1})
    assert listed(session.deltas({"w": Rows([0, 0], [[1], [2]])}, encoding)["w"]) == ([0], [-0.1])
    assert listed(session.deltas({"w": Rows([0], [[4]])}, encoding)["w"]) == ([0], [-0.08])


def test_rows_come_back_sorted_beside_dense_tensors(create, encoding):
    session = create({"w": np.zeros((10, 2)), "b": [0]}, optimizer=SGD)
    reply = session.step({"w": Rows([9, 3, 9], [[1, 1], [0, 4], [-1, 1]]), "b": [4]}, encoding)
    assert listed(reply["deltas"]["w"]) == ([3, 9], [0, -0.4, 0, -0.2])
    assert (reply["deltas"]["b"].tolist(), reply["grad_norm"]) == ([-0.4], 6)


@pytest.mark.parametrize(
    ("name", "oracle"), [("adam", torch.optim.SparseAdam), ("adagrad", torch.optim.Adagrad)]
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_rows_follow_torch(create, encoding, dtype, name, oracle):
    params, random = random_tensors({"w": (20, 3)}, dtype, 0), np.random.default_rng(1)
    session = create(params, dtype=dtype, optimizer={"name": name, "lr": 0.1})
    table = torch.tensor(params["w"])
    optimizer = oracle([table], lr=0.1)
    for _ in range(15):
        rows = Rows(random.integers(20, size=6), random.standard_normal((6, 3)).astype(dtype))
        params = follow(params, session.step({"w": rows}, encoding))
        table.grad = torch.sparse_coo_tensor(
            rows.indices[None], rows.values, table.shape, check_invariants=True
        )
        optimizer.step()
    assert bits(params) == bits(session.params())
    assert params["w"] == approx(table.numpy(), abs=1e-5)


def test_other_rows_neither_decay_nor_coast(create, encoding):
    session = create({"w": np.ones((3, 2))}, optimizer=ADAMW)
    session.step(session.random(0), encoding)
    before = session.params()["w"]
    session.step({"w": Rows([1], [[0, 0]])}, encoding)
    assert (session.params()["w"] != before).all(axis=1).tolist() == [False, True, False]


def test_all_the_rows_are_the_dense_gradient(create, encoding, dtype):
    optimizer = SGD | {"momentum": 0.9, "weight_decay": 0.1}
    settings = {"dtype": dtype, "optimizer": optimizer, "clip": {"value": 1, "norm": 1}}
    session, dense = (create({"w": np.ones((4, 2, 3))}, **settings) for _ in range(2))
    grads = session.random(0)
    session.step({"w": Rows(np.arange(4, dtype=np.int32)[::-1].copy(), grads["w"][::-1])}, encoding)
    dense.step(grads, encoding)
    assert session.state() == dense.state()


def test_an_empty_batch_of_rows_moves_nothing(create, encoding):
    session = create({"w": np.ones((3, 2))}, optimizer=ADAMW)
    reply = session.step({"w": Rows(np.zeros(0, int), np.zeros((0, 2)))}, encoding)
    assert (reply["applied"], listed(reply["deltas"]["w"])) == (True, ([], []))
    assert (session.params()["w"] == 1).all()


def test_accumulated_deltas_cover_all_that_any_gradient_covered(create, encoding):
    session = create({"w": np.zeros((4, 1))}, optimizer=SGD, accumulate=2)
    assert listed(session.deltas({"w": Rows([3, 1], [[2], [2]])}, encoding)["w"]) == (
        [1, 3],
        [0, 0],
    )
    rows = session.deltas({"w": Rows([0, 1], [[4], [4]])}, encoding)["w"]
    assert listed(rows) == ([0, 1, 3], [-0.2, -0.3, -0.1])
    session.step({"w": np.full((4, 1), 2)}, encoding)
    dense = session.deltas({"w": Rows([2], [[2]])}, encoding)["w"]
    assert dense.ravel().tolist() == approx([-0.1, -0.1, -0.2, -0.1])


def test_a_raw_reply_has_the_rows_in_their_places(create, encoding):
    session = create({"w": np.zeros((3, 1))}, optimizer=SGD)
    reply = session.step({"w": Rows([1], [[1]])}, encoding, accept=RAW)
    assert reply["deltas"]["w"].tolist() == [[0], [-0.1], [0]]


def test_other_rows_at_a_used_step_are_no_resend(create, encoding):
    session = create({"w": np.zeros((3, 1))}, optimizer=SGD)
    first = ok(session.send({"w": Rows([1], [[1]])}, encoding, step=0))
    with session.unchanged():
        assert session.send({"w": Rows([1], [[1]])}, encoding, step=0).content == first.content
        refused(session.send({"w": Rows([2], [[1]])}, encoding, step=0), 409, code="step-conflict")


@pytest.mark.parametrize(
    ("grads", "mentions"),
    [
        ({"w": Rows([2], [[1, 1]])}, ["'w'", "row 2", "0 to 1"]),
        ({"w": Rows([0, -1], [[1, 1]] * 2)}, ["'w'", "row -1"]),
        ({"w": Rows([0.5], [[1, 1]])}, ["'w'", "whole numbers"]),
        ({"w": Rows([True], [[1, 1]])}, ["'w'"]),
        ({"w": Rows([[0, 1], [0, 1]], np.ones((4, 2)))}, ["'w'", "indices"]),
        ({"w": Rows([0, 1], [[1, 1]])}, ["'w'", "[1, 2]", "[2, 2]"]),
        ({"w": Rows([0], [[1, 1, 1]])}, ["'w'", "[1, 3]", "[1, 2]"]),
        ({"w": Rows([0], [[1, np.nan]])}, ["'w'", "NaN"]),
        ({"w": Rows([0, 0], [[1, 1e308]] * 2)}, ["'w'", "too large"]),
        ({"scalar": Rows([0], [1])}, ["'scalar'", "rows"]),
    ],
)
def test_rows_that_do_not_fit(create, encoding, grads, mentions):
    session = create({"w": np.ones((2, 2)), "scalar": 1}, optimizer=SGD)
    with session.unchanged():
        refused(session.send(grads, encoding), 422, *mentions)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_rule_that_needs_whole_tensors_says_so(create, encoding, accumulate):
    session = create({"w": np.ones((2, 2))}, optimizer="lamb", accumulate=accumulate)
    with session.unchanged():
        refused(session.send({"w": Rows([0], [[1, 1]])}, encoding), 422, "lamb", "'w'", "whole")
