"""Metrics that have names."""

import pytest
from pytest import approx

from tests.service.calls import SGD, Session, open_file, refused

WATCHER = {"name": "plateau", "patience": 0, "metric": "précision"}


def test_they_join_their_step_and_leave_the_unnamed_one_alone(create, replica):
    session = create({"w": [0]}, optimizer=SGD)
    session.metric(0.1, name="accuracy")
    session.step({"w": [1]})
    for value, name in [(0.9, "accuracy"), (2, None), ("-Infinity", "loss"), (0.8, "accuracy")]:
        session.metric(value, name=name)
    start, first, again = session.on(replica).history()
    assert (start["step"], start["metric"], start["metrics"]) == (0, None, {"accuracy": 0.1})
    assert (first["lr"], first["metric"]) == (0.1, 2)
    assert first["metrics"] == {"accuracy": 0.9, "loss": None}
    assert first["not_finite"] == {"metrics.loss": "-Infinity"}
    assert (again["step"], again["lr"], again["metrics"]) == (1, None, {"accuracy": 0.8})
    assert open_file(session.checkpoint())[1]["gradwire_format"] == "2"


def test_a_schedule_hears_only_the_one_that_it_watches(create):
    session = create({"w": [0]}, optimizer=SGD, schedule=WATCHER)
    names = ["précision", None, "other", "other", "pre\u0301cision"]
    assert [session.metric(1, name=name)["lr"] for name in names] == approx([0.1] * 4 + [0.01])
    assert session.patch(schedule={"metric": None})["lr"] == approx(0.01)
    assert [session.metric(5, name=name)["lr"] for name in (None, "précision", None)] == approx(
        [0.01, 0.01, 0.001]
    )


def test_each_name_numbers_its_own_reports(create, http):
    session = create({"w": [0]})
    for name in ("a", "b", None, "a"):
        session.metric(1, name=name, report=0)
    copy = Session.restore(http, session.checkpoint())
    copy.metric(2, name="b", report=0)
    assert [(p["metric"], p["metrics"]) for p in copy.history()] == [(1, {"a": 1, "b": 1})]
    copy.request("DELETE")


def test_one_key_cannot_stand_for_two_names(create):
    session, key = create({"w": [0]}), {"idempotency-key": "k"}
    replies = [
        session.request("POST", "/metric", json={"value": 1, "name": name}, headers=key)
        for name in "aab"
    ]
    assert [reply.is_success for reply in replies] == [True, True, False]
    assert [point["metrics"] for point in session.history()] == [{"a": 1}]


@pytest.mark.parametrize("name", ["", " ", "a\nb", "a\0", "x" * 129, 5, ["a", "b"]], ids=repr)
def test_a_bad_name_is_refused(create, name):
    session = create({"w": [0]})
    with session.unchanged():
        refused(session.request("POST", "/metric", json={"value": 1, "name": name}), 422, "name")
        changes = {"schedule": WATCHER | {"metric": name}}
        refused(session.request("PATCH", json=changes), 422, "metric")


def test_plateau_cannot_watch_both_a_metric_and_the_loss(create):
    changes = {"schedule": WATCHER | {"every": 2}}
    refused(create({"w": [0]}).request("PATCH", json=changes), 422, "metric or every")


def test_names_have_a_limit(create):
    session = create({"w": [0]})
    for number in range(128):
        session.metric(number, name=f"epoch {number}")
    body = {"value": 1, "name": "one more"}
    refused(session.request("POST", "/metric", json=body), 422, "128", "same name")
    session.metric(1, name="epoch 5")
