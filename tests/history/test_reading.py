"""Ranges, resolutions, and losses that were not sent or not finite."""

import numpy as np
import pytest

from gradwire import Client
from tests.service.calls import SGD, Session, ok, open_file, refused
from tests.service.test_checkpoints import rewritten
from tests.support.histories import with_history

ONE = {"w": [1]}


@pytest.fixture
def session(create):
    return create({"w": [0]}, optimizer=SGD)


def read(session, **query):
    return ok(session.request("GET", "/history", params=query)).json()


def greatest(points):
    return max(
        p["stretch"]["values"]["loss"]["max"] if "stretch" in p else p["loss"] for p in points
    )


def losses(session):
    return [(p["loss"], p.get("not_finite", {}).get("loss")) for p in session.history()]


@pytest.mark.slow
def test_every_step_outlasts_snapshots_a_restart_and_copies(session, service, replica, http):
    sent = {step: 99.0 if step == 1230 else 1 / step for step in range(10, 2501, 10)}
    with Client(service.url) as client:
        quick = client.session(session.id)
        for step in range(1, 2504):
            quick.step({"w": np.ones(1)}, loss=sent.get(step))
    every = read(session, points=2503)
    assert [point["step"] for point in every["points"]] == list(range(1, 2504))
    plain = read(session.on(replica))
    assert (plain["thinned"], every["thinned"]) == (True, False) and len(plain["points"]) <= 1000
    assert {p["step"]: p["loss"] for p in plain["points"] if p["loss"]} == sent
    assert plain["points"][-1] == every["points"][-1]
    assert session.show()["last_loss"] == {"step": 2500, "value": 1 / 2500, "not_finite": None}
    for copy in (session.fork(), Session.restore(http, session.checkpoint())):
        assert read(copy, points=2503) == every
        assert copy.show()["last_loss"]["step"] == 2500
        copy.request("DELETE")


@pytest.mark.slow
@pytest.mark.parametrize("spike", [1, 123_457, 999_999])
def test_a_spike_in_a_million_steps_shows_at_any_zoom(session, spike):
    (curve := np.ones(10**6))[spike - 1] = 50
    ok(session.send_checkpoint(with_history(session.checkpoint(), curve)))
    for reach in (10**6, 30_000, 100, 0):
        for points in (2, 1000):
            query = {"first": max(0, spike - reach), "last": spike + reach, "points": points}
            found = read(session, **query)["points"]
            assert greatest(found) == 50 and len(found) <= points
    assert len(read(session, first=900_001, last=901_000)["points"]) == 1000


@pytest.mark.parametrize("loss", ["NaN", "Infinity", "-Infinity"])
def test_not_sent_and_not_finite_differ(session, replica, encoding, loss):
    for each in (1, loss, None):
        session.step(ONE, encoding, **({"loss": each} if each else {}))
    for reader in (session, session.on(replica)):
        assert losses(reader) == [(1, None), (None, loss), (None, None)]
        assert reader.show()["last_loss"] == {"step": 2, "value": None, "not_finite": loss}
    assert open_file(session.checkpoint())[1]["gradwire_format"] == "1"


def test_one_share_that_is_not_finite_makes_the_mean_so(create, replica):
    session = create({"w": [0]}, optimizer=SGD, accumulate=2)
    shares = [("Infinity", 1), (1, 1), (1, 1), (3, 1), ("Infinity", 1), ("-Infinity", 1)]
    for loss, weight in [*shares, ("NaN", 0), (5, 1)]:
        session.step(ONE, loss=loss, weight=weight)
    expected = [(None, "Infinity"), (2, None), (None, "NaN"), (5, None)]
    assert losses(session) == losses(session.on(replica)) == expected


def test_so_does_one_worker_of_a_round_but_not_of_a_cancelled_one(create):
    session = create({"w": [0]}, optimizer=SGD, workers={"mode": "population", "count": 2})

    def send(worker, loss):
        session.send(ONE, worker=worker, loss=loss, step=session.show()["step"], wait=False)

    send("a", "NaN")
    send("b", 1)
    send("a", "NaN")
    ok(session.send_params(ONE))
    send("a", 1)
    send("b", 3)
    assert losses(session) == [(None, "NaN"), (2, None)]


def test_privacy_hides_even_that_a_loss_was_not_finite(create):
    session = create({"w": [0]}, clip={"each": 1}, privacy={"noise_multiplier": 1, "delta": 1e-5})
    session.step(ONE, loss="NaN")
    assert losses(session) == [(None, None)] and session.show()["last_loss"] is None


def test_a_state_from_an_abandoned_branch_gets_none_of_the_other_branch(session):
    def train(*values):
        for loss in values:
            session.step(ONE, loss=loss)
        session.metric(values[-1], name="score")
        return session.request("GET", "/checkpoint", headers={"prefer": "history=outline"}).content

    trunk, branch = train(1, 2), train(3, 4)
    assert "history" not in open_file(branch)[1]
    ok(session.send_checkpoint(rewritten(trunk, updates="2")))
    train(30, 40, 50)
    ok(session.send_checkpoint(rewritten(branch, updates="4")))
    seen = [(p["step"], p["loss"], p.get("metrics")) for p in session.history()]
    assert seen == [(1, 1, None), (2, 2, {"score": 2}), (3, 3, None), (4, 4, None)]


@pytest.mark.parametrize(
    ("query", "mention"),
    [
        ({"first": 5, "last": 4}, "after"),
        ({"first": -1}, "first"),
        ({"last": "end"}, "last"),
        ({"points": 1}, "points"),
        ({"points": 10**6 + 1}, "points"),
        ({"point": 10}, "'points'"),
    ],
    ids=str,
)
def test_a_bad_range_is_refused(session, query, mention):
    refused(session.request("GET", "/history", params=query), 422, mention)


def test_counts_may_be_written_as_other_languages_write_them(session):
    session.step(ONE)
    assert len(read(session, first="0.0", last="1e+05", points="1e3")["points"]) == 1


@pytest.mark.parametrize("text", ["?", "AAAA", "é"])
def test_a_damaged_history_is_refused(session, text):
    session.step(ONE)
    with session.unchanged():
        file = rewritten(session.checkpoint(), history=text)
        refused(session.send_checkpoint(file), 422, "history")
