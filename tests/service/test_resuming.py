"""A checkpoint that gives its `updates` takes the count and the history back to that update."""

import json

import numpy as np
import pytest

from gradwire import Client
from tests.service.calls import RAW, SAFETENSORS, SGD, Session, ok, open_file, refused
from tests.service.test_checkpoints import rewritten

ONE = {"w": np.ones(1)}


@pytest.fixture
def session(create):
    return create({"w": np.zeros(1)}, optimizer=SGD)


def train(session, losses, metric_every=None):
    for loss in losses:
        session.step(ONE, RAW, loss=loss)
        if metric_every and not loss % metric_every:
            session.metric(loss)


def after(updates, session, **metadata):
    """As an adapter writes it: the tensors and a count, with no ledger."""
    given = {"ledger": None, "history_step": None, "updates": str(updates)} | metadata
    return rewritten(session.checkpoint(), **given)


def resume(session, updates):
    before, shown = session.show(), ok(session.send_checkpoint(after(updates, session))).json()
    assert (shown["updates"], shown["step"]) == (updates, before["step"] + 1)


def seen(session, quantity="loss"):
    return [(p["step"], p[quantity]) for p in session.history() if p[quantity] is not None]


def numbered(steps):
    return [(step, step) for step in steps]


def test_repeated_resumes_leave_the_history_of_one_run(session, replica):
    train(session, range(1, 18), metric_every=4)
    for saved, killed in [(10, 14), (12, 13), (8, 20)]:
        resume(session, saved)
        assert (session.show()["loss"], session.show()["history_step"]) == (saved, saved)
        train(session, range(saved + 1, killed + 1), metric_every=4)
    assert seen(session) == numbered(range(1, 21))
    assert seen(session, "metric") == numbered(range(4, 21, 4))
    assert session.on(replica).history() == session.history()


def test_starting_over_empties_it(session):
    session.metric(1)
    train(session, [7, 8])
    resume(session, 0)
    assert session.history() == []
    train(session, [1, 2])
    assert seen(session) == numbered([1, 2])


def test_a_count_beyond_the_sessions_leaves_a_gap_that_can_be_resumed_into(session):
    train(session, [1, 2])
    resume(session, 100)
    train(session, [101, 102])
    resume(session, 101)
    assert seen(session) == numbered([1, 2, 101])
    resume(session, 50)
    train(session, [51])
    assert seen(session) == numbered([1, 2, 51])


def test_steps_that_made_no_update_do_not_move_the_cut(session):
    for loss in (1, 2, 3):
        train(session, [loss])
        ok(session.send_params(ONE))
        session.metric(loss)
    resume(session, 2)
    train(session, [30])
    assert seen(session) == [(1, 1), (3, 2), (4, 30)]
    assert seen(session, "metric") == [(2, 1), (3, 2)]


def test_under_accumulate_the_history_still_counts_gradients(session):
    session.patch(accumulate=3)
    train(session, [1] * 11)
    assert session.show()["accumulated"] == 2
    whole = rewritten(session.checkpoint(), updates="3")
    ok(session.send_checkpoint(rewritten(whole, {"pending/w": None}, ledger=None, updates="2")))
    assert session.show()["accumulated"] == 0
    train(session, [1] * 3)
    assert [step for step, _ in seen(session)] == [3, 6, 9]
    ok(session.send_checkpoint(whole))
    train(session, [1])
    assert [step for step, _ in seen(session)] == [3, 6, 9, 12]


def test_a_long_history_is_cut_at_its_very_point(session, service):
    with Client(service.url) as client:
        quick = client.session(session.id)
        for step in range(1, 601):
            quick.step(ONE, loss=step)
    resume(session, 400)
    train(session, range(401, 407))
    assert seen(session) == numbered(range(1, 407))


@pytest.mark.parametrize("way", ["fork", "import", "import with a count", "restore with a count"])
def test_a_copy_of_a_resumed_session_counts_on(session, http, way):
    train(session, range(1, 6))
    resume(session, 3)
    train(session, [4])
    file = rewritten(session.checkpoint(), updates="4" if "count" in way else None)
    if way == "fork":
        copy = session.fork()
    elif "import" in way:
        copy = Session.restore(http, file)
    else:
        train(copy := session, [50, 60])
        ok(session.send_checkpoint(file))
    train(copy, [5, 6])
    assert seen(copy) == numbered(range(1, 7))
    copy.request("DELETE")


def test_an_import_with_only_a_count_starts_there(session, http):
    copy = Session.restore(http, after(10, session))
    train(copy, [11])
    assert (copy.show()["updates"], seen(copy)) == (11, numbered([11]))
    copy.request("DELETE")


def test_the_points_of_release_0_1_0_are_cut_by_their_steps(session):
    train(session, range(1, 6), metric_every=2)
    ledger = json.loads(open_file(file := session.checkpoint())[1]["ledger"])
    for series in (ledger["history"], ledger["metrics"]):
        for point in (*series["kept"], series["latest"]):
            del point[8:]
    ok(session.send_checkpoint(rewritten(file, ledger=json.dumps(ledger))))
    resume(session, 3)
    train(session, [4])
    assert (seen(session), seen(session, "metric")) == (numbered(range(1, 5)), numbered([2]))


@pytest.mark.parametrize("count", ["-1", "1.5", "", "٣", "9" * 16, "9" * 5000])
def test_a_bad_count_is_refused(session, count):
    refused(session.send_checkpoint(after(count, session)), 422, "updates")


@pytest.mark.parametrize(("rule", "slot"), [("adam", "max_exp_avg_sq"), ("sgd", "momentum_buffer")])
def test_a_slot_that_these_options_do_not_use_is_ignored(session, rule, slot):
    session.patch(optimizer=rule)
    file, before = session.checkpoint(), session.state()
    ok(session.send_checkpoint(rewritten(file, {f"state/{slot}/w": np.ones(1)})))
    assert session.state() == before
    for entry in (f"state/{slot}/other", "state/square_avg/w"):
        refused(session.send_checkpoint(rewritten(file, {entry: np.ones(1)})), 422, "keeps no")


def test_each_rule_lists_the_state_that_it_can_keep(http):
    state = {name: rule["state"] for name, rule in http.get("/v1/optimizers").json().items()}
    assert state["sgd"] == {"momentum_buffer": "elementwise"}
    assert state["nadam"]["mu_product"] == "scalar"
    assert state["adafactor"] == dict.fromkeys(["variance", "row_var", "col_var"], "summary")
    assert {"momentum_buffer", "exp_avg", "exp_avg_sq"} <= state["muon"].keys()


@pytest.mark.parametrize("encoding", [RAW, SAFETENSORS])
def test_a_binary_reply_shows_whether_the_settings_changed(session, encoding):
    digests = []
    for lr in (0.1, 0.2, 0.1):
        digests.append(session.patch(optimizer={"lr": lr})["settings_digest"])
        assert session.send(ONE, encoding).headers["gradwire-settings"] == digests[-1]
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize("parts", [False, True])
def test_the_client_keeps_the_latest_digest(service, parts):
    with Client(service.url, parts=parts) as client:
        session = client.create(params := np.zeros(600))
        assert session._sender.settings_digest == session.settings["settings_digest"]
        changed = client.session(session.id).patch(optimizer={"lr": 0.5})
        session.update(params, np.ones(600))
        assert session._sender.settings_digest == changed["settings_digest"]
        session.delete()
