"""Rounds on NumPy arrays."""

import subprocess
import sys

import numpy as np
import pytest

from gradwire import Invalid, LocalRounds

ASYNC = {"mode": "async"}


@pytest.mark.parametrize("workers", [None, ASYNC])
@pytest.mark.parametrize("way", ["pull", "load", "load train", "load views"])
def test_sampled_clients_send_only_their_own_progress(client, id, way, workers):
    models = [{"a": {"w": np.zeros(1)}} for _ in range(2)]
    team = [
        LocalRounds(client, model, id=id, workers=workers, worker=rank if workers else None)
        for rank, model in enumerate(models)
    ]
    for done in range(1, 5):
        rounds, model = team[done % 2], models[done % 2]
        if way == "pull":
            rounds.pull()
        elif way == "load train":
            rounds.session.load(model, view="train")
        else:
            rounds.session.load(model if way == "load" else {"a.w": model["a"]["w"][:]})
        model["a"]["w"] += 1
        rounds.sync()
        assert model["a"]["w"] == done


def test_a_rebound_entry_is_followed(client):
    model = {"w": np.zeros(2), "layers": [np.zeros(1)]}
    rounds = LocalRounds(client, model, optimizer={"lr": 0.5})
    model["w"], model["layers"] = model["w"] + 2, [np.full(1, 4.0)]
    rounds.sync()
    assert (model["w"].tolist(), model["layers"][0]) == ([1, 1], 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": np.zeros(()) + 1}, "'b' must be a writable NumPy array, and is a float64"),
        ({"w": np.zeros(3)}, r"'w' now has the shape \[3\]"),
        ({"w": None}, "no longer has .* 'w'"),
        ({"v": np.zeros(1)}, "'v' is new"),
    ],
)
def test_an_entry_that_no_longer_fits_is_refused(client, change, message):
    model = {"w": np.zeros(2), "b": np.zeros(())}
    rounds = LocalRounds(client, model)
    model |= change
    with pytest.raises(Invalid, match=message):
        rounds.sync()
    assert rounds.session.info()["updates"] == 0


def test_training_that_cannot_be_seen_gets_one_warning(client, caplog):
    rounds = LocalRounds(client, np.zeros(2))
    rounds.sync(weight=0)
    assert not caplog.text
    rounds.sync(), rounds.sync()
    assert caplog.text.count("ended with the model unchanged") == 1


def test_a_mask_among_the_buffers_is_left_out(client):
    model = {"w": np.zeros(1), "mask": np.array([0, -np.inf])}
    assert LocalRounds(client, model, buffers=["mask"]).session.layout.names == ["w"]


def test_the_session_shows_where_the_rounds_stand(client):
    rounds = LocalRounds(client, model := np.zeros(1))
    session = rounds.session
    model += 1
    reply = rounds.sync()
    assert (session.next_step, session.last, session.joined) == (1, reply, False)
    session.patch(optimizer={"lr": 0.5})
    model += 1
    rounds.sync()
    assert model == session.params()["w"] == 1.5


@pytest.mark.slow
def test_arrays_need_no_torch(service):
    script = (
        "import sys, numpy, gradwire\n"
        f"rounds = gradwire.LocalRounds(gradwire.Client({service.url!r}), numpy.zeros(1))\n"
        "rounds.load_state_dict(rounds.state_dict())\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_resuming_takes_the_weights_that_a_session_was_seeded_with(client, id):
    LocalRounds(client, np.full(1, 5.0), id=id)
    rounds = LocalRounds(client, model := np.zeros(1), id=id, resume=True)
    model += 1
    rounds.sync()
    assert model == 6


def test_a_round_that_is_dropped_says_so(client, caplog):
    rounds = LocalRounds(client, model := np.zeros(1))
    client.session(rounds.session.id).set_params(np.ones(1))
    model += 10
    assert not rounds.sync().applied
    assert "pull()" in caplog.text
