"""What an adapter's saved state, or a count alone, leaves of the metrics and losses."""

import numpy as np
import pytest
import torch

from gradwire.torch import RemoteOptimizer
from tests.service.calls import SGD, Session, new_id, ok
from tests.service.test_checkpoints import rewritten

ONE = {"w": [1]}
WATCHER = {"name": "plateau", "patience": 0, "metric": "score"}


def saved(session):
    """As a `state_dict` holds it."""
    file = session.request("GET", "/checkpoint", headers={"prefer": "history=outline"}).content
    return rewritten(file, history_step=None, updates=str(session.show()["updates"]))


def train(session, steps):
    for step in steps:
        session.step(ONE)
        session.metric(step, name="score", report=step)


def scores(session):
    return [(p["step"], p["metrics"]["score"]) for p in session.history() if "metrics" in p]


@pytest.mark.parametrize("accumulate", [1, 2, 4])
@pytest.mark.parametrize("is_repeated", [False, True])
def test_an_evaluation_after_the_saving_stays_once(create, accumulate, is_repeated):
    session = create({"w": [0]}, optimizer=SGD, accumulate=accumulate, schedule=WATCHER)
    train(session, range(1, 6))
    session.step(ONE)
    state, cut = saved(session), session.metric(6, name="score", report=6)["lr"]
    train(session, [7, 8, 9])
    ok(session.send_checkpoint(state))
    if is_repeated:  # The saved schedule has not heard it.
        assert session.metric(6, name="score", report=6)["lr"] == cut
    train(session, [7, 8])
    assert scores(session) == [(step, step) for step in range(1, 9)]


@pytest.mark.parametrize("ledger", [{}, {"ledger": None}], ids=["ledger", "no ledger"])
def test_reports_that_were_cut_off_count_again_and_the_others_do_not(create, ledger):
    session = create({"w": [0]}, optimizer=SGD)
    train(session, range(1, 5))
    ok(session.send_checkpoint(rewritten(session.checkpoint(), updates="2", **ledger)))
    session.metric(2, name="score", report=2)
    train(session, [3, 4])
    assert scores(session) == [(step, step) for step in range(1, 5)]


def test_a_baseline_outlasts_a_state_from_before_the_first_step(create):
    session = create({"w": [0]}, optimizer=SGD)
    session.metric(0, name="score", report=0)
    session.metric(7)
    state = saved(session)
    train(session, [1, 2])
    ok(session.send_checkpoint(state))
    assert scores(session) == [(0, 0)] and session.history()[0]["metric"] == 7


@pytest.mark.slow
def test_an_outline_keeps_the_losses_that_are_sent_now_and_then(create, http, client):
    session = create({"w": [0]}, optimizer=SGD)
    quick = client.session(session.id)
    for step in range(1, 606):
        quick.step({"w": np.ones(1)}, loss=None if step % 10 else step)
    copy = Session.restore(http, saved(session))
    assert [p["loss"] for p in copy.history() if p["loss"]] == list(range(10, 601, 10))
    assert copy.show()["last_loss"]["step"] == 600
    copy.request("DELETE")


def optimizer_of(client, id, **settings):
    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    return RemoteOptimizer([weight], "sgd", lr=0.1, client=client, id=id, **settings)


def test_a_run_that_starts_over_has_its_own_baseline_tags_and_rate(client):
    (first := optimizer_of(client, id := new_id(), tags=["old"])).step()
    first.session().metric(1, "score")
    second = optimizer_of(client, id, resume=False)
    second.session().metric(0.5, "score", report=0)
    second.session().patch(next_lr=0.25)
    second.step()
    session = client.session(id)
    seen = [(p["step"], p["lr"], p.get("metrics")) for p in session.history()]
    assert seen == [(0, None, {"score": 0.5}), (1, 0.25, None)]
    assert session.settings["tags"] is None
    session.delete()
