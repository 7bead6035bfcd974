"""Metrics, and the record of a run."""

import time

import pytest
from pytest import approx

from tests.service.calls import SGD, refused

PLATEAU = {"name": "plateau", "patience": 0}


def test_each_update_is_a_point_and_a_metric_joins_its_step(create, encoding):
    session, began = create({"w": [0, 0]}, optimizer=SGD, clip={"norm": 1}), time.time()
    assert session.history() == []
    session.step({"w": [3, 4]}, encoding, loss=2.5)
    assert session.metric(0.31) == {"step": 1, "lr": 0.1}
    session.step({"w": [0.3, 0.4]}, encoding, lr=0.5)
    points = session.history()
    assert began <= points[0].pop("time") <= points[1].pop("time") <= time.time()
    names = ["step", "loss", "metric", "lr", "grad_norm", "update_norm", "staleness"]
    rows = [(1, 2.5, 0.31, 0.1, 5, 0.1, None), (2, None, None, 0.5, 0.5, 0.25, None)]
    assert points == [approx(dict(zip(names, row, strict=True))) for row in rows]


def test_an_accumulated_update_has_the_weighted_mean_of_its_losses(create):
    session = create({"w": [0]}, optimizer=SGD, accumulate=2)
    session.step({"w": [1]}, loss=1, weight=1)
    session.step({"w": [1]}, loss=5, weight=3)
    assert [(point["step"], point["loss"]) for point in session.history()] == [(2, 4)]


@pytest.mark.parametrize("loss", ["NaN", "Infinity", "-Infinity", "NA"])
def test_a_loss_that_is_not_finite_does_not_stop_a_step(create, encoding, loss):
    session = create({"w": [0]}, optimizer=SGD)
    assert session.step({"w": [1]}, encoding, loss=loss)["applied"]
    assert session.history()[0]["loss"] is None


def test_a_numbered_report_counts_once(create, replica):
    session = create({"w": [0]}, optimizer=SGD, schedule=PLATEAU)
    assert [session.metric(1, report=n)["lr"] for n in (0, 1)] == approx([0.1, 0.01])
    with session.unchanged():
        assert session.metric(1, report=1)["lr"] == approx(0.01)
        assert session.on(replica).metric(1, report=0)["lr"] == approx(0.01)
    assert session.metric(1, report=2)["lr"] == approx(0.001)


def test_a_metric_that_is_not_a_number_is_no_improvement(create, replica):
    session = create({"w": [0]}, optimizer=SGD, schedule=PLATEAU)
    assert [session.metric(value)["lr"] for value in (1, "NaN", 0.5)] == approx([0.1, 0.01, 0.01])
    assert session.on(replica).checkpoint() == session.checkpoint()


def test_plateau_can_read_the_steps_losses_instead(create, encoding):
    session = create({"w": [0]}, optimizer=SGD, schedule=PLATEAU | {"every": 2})
    with session.unchanged():
        refused(session.send({"w": [1]}, encoding), 422, "plateau", "loss")
    rates = [session.step({"w": [1]}, encoding, loss=loss)["lr"] for loss in (3, 1, 1, 4, 1)]
    assert rates == approx([0.1] * 4 + [0.01])


@pytest.mark.parametrize(
    ("body", "mention"),
    [
        ({}, "value"),
        ({"valeu": 1}, "'value'"),
        ({"value": "low"}, "value"),
        ({"value": True}, "value"),
        ({"value": [1, 2]}, "value"),
        ({"value": 1, "report": -1}, "report"),
    ],
    ids=str,
)
def test_a_bad_metric_changes_nothing(create, body, mention):
    session = create({"w": [0]}, schedule=PLATEAU)
    with session.unchanged():
        refused(session.request("POST", "/metric", json=body), 422, mention)
