"""Many clients on one model, and one client of many."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

from gradwire import Client, Invalid, LocalRounds, Study
from tests.support.server import clean_environment
from tests.support.service import Service

SIZES = {"clients": 1000, "per_round": 4, "dropout": 0.3}


def trained(w, turn):
    return w - 0.5 * (w - np.random.default_rng(turn.seed).normal(turn.client, size=w.shape))


def trainer(model):
    def train(turn):
        model["w"] = trained(model["w"], turn)
        return {"weight": 1 + turn.client % 3, "loss": turn.round}

    return train


def test_a_study_is_fedavg_over_the_clients_that_report(client):
    model = {"w": np.zeros(3)}
    study = Study(client, model, **SIZES)
    scores = study.run(7, trainer(model), lambda: model["w"][0], every=3)
    expected = [np.zeros(3)]
    for turns in map(study.turns, range(7)):
        results = [trained(expected[-1], turn) for turn in turns]
        expected.append(np.average(results, 0, [1 + turn.client % 3 for turn in turns]))
    assert model["w"] == pytest.approx(expected[-1])
    assert scores == pytest.approx({done: expected[done][0] for done in (0, 3, 6, 7)})
    assert len(study.session.info()["roster"]["members"]) == 8


def test_clients_are_drawn_evenly_and_drop_out_at_the_given_rate(client):
    def rounds(**options):
        study = Study(client, [np.zeros(1)], clients=20, per_round=10, **options)
        return [[turn.client for turn in study.turns(round)] for round in range(500)]

    drawn, reporting = rounds(), rounds(dropout=0.3)
    assert {len(set(names)) for names in drawn} == {10}
    counts = Counter(name for names in drawn for name in names)
    assert list(counts.values()) == pytest.approx([250] * 20, abs=50)
    assert all(set(some) <= set(names) for some, names in zip(reporting, drawn, strict=True))
    assert np.mean([len(names) for names in reporting]) == pytest.approx(7, abs=0.3)
    assert min(map(len, rounds(dropout=0.99))) == 1
    assert drawn == rounds() != rounds(seed=1)


def test_a_study_goes_on_from_a_checkpoint_under_a_new_id(client, id):
    model = {"w": np.zeros(3)}
    study = Study(client, model, "fedadam", **SIZES)
    study.run(2, trainer(model))
    client.restore(study.session.checkpoint(), id=id)
    study.run(5, trainer(model))
    copy = {"w": np.zeros(3)}
    Study(client, copy, "fedadam", id=id, **SIZES).run(5, trainer(copy))
    assert copy["w"].tobytes() == model["w"].tobytes()


@pytest.mark.parametrize("change", ["restore", "set_params"])
def test_a_study_skips_no_round_after_a_change_to_its_session(client, id, change):
    def run(rounds, **more):
        study = Study(client, model := {"w": np.zeros(3)}, "fedadam", **SIZES, **more)
        scores = study.run(rounds, trainer(model), lambda: model["w"][0])
        return study.session, model, scores

    session, model, _ = run(2, id=id)
    saved = session.checkpoint()
    for _ in range(2):
        if change == "restore":
            run(4, id=id)
            client.restore(saved, id=id, replace=True)
        else:
            session.set_params(model)
    (session, model, scores), (_, expected, expected_scores) = run(5, id=id), run(5)
    assert model["w"].tobytes() == expected["w"].tobytes()
    assert scores == expected_scores
    assert [point["step"] for point in session.history()] == list(range(6))


@pytest.mark.parametrize("form", [lambda x: x, lambda x: {"score": x, "one": 1.0}])
def test_scores_from_before_a_restart_are_complete(client, id, form):
    def run(rounds, values):
        study = Study(client, model := {"w": np.zeros(3)}, id=id, **SIZES)
        return study.run(rounds, trainer(model), lambda: form(values.pop(0)))

    run(2, [np.nan, -np.inf, 0.0])
    expected = dict(enumerate(map(form, [np.nan, -np.inf, 0.0, 3.0])))
    np.testing.assert_equal(run(3, [0.0, 3.0]), expected)


def test_settings_reach_the_session(client):
    model = [np.zeros(1)]

    def train(turn):
        model[0] += [1e9, 1, 2][turn.place]

    Study(client, model, clients=9, per_round=3, reduce="median").run(2, train)
    assert model[0].tolist() == [4]


def test_a_modules_statistics_are_averaged_and_evaluation_does_not_train_it(client):
    model = torch.nn.BatchNorm1d(1, momentum=0.5)

    def train(turn):
        model(torch.full((2, 1), 4.0 * (turn.place + 1)))

    study = Study(client, model, "fedadam", clients=5, per_round=2)
    study.run(2, train, lambda: model(torch.full((2, 1), 100.0)).sum().item())
    assert model.running_mean.tolist() == [4.5]


KILLED_STUDY = """
import os, signal, sys
import numpy as np
from gradwire import Client, Study

id, calls_left = sys.argv[1], int(sys.argv[2])
model = [np.zeros(3)]

def count_call():
    global calls_left
    if (calls_left := calls_left - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)

def train(turn):
    count_call()
    model[0] += np.random.default_rng(turn.seed).normal(size=3) - model[0] / 2

def evaluate():
    count_call()
    return model[0].sum()

schedule = {"name": "plateau", "patience": 0, "factor": 0.5}
study = Study(Client(), model, "fedadam", clients=50, per_round=3, id=id, schedule=schedule)
print(study.run(4, train, evaluate), model[0].tobytes())
"""


@pytest.mark.slow
def test_a_script_that_is_killed_goes_on_to_the_same_bits_and_scores(service, id):
    def run(id, calls):
        command = [sys.executable, "-c", KILLED_STUDY, id, str(calls)]
        environment = clean_environment(GRADWIRE_URL=service.url)
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)

    # In the first round, before an evaluation, and in a later round.
    assert [run(id, calls).returncode for calls in (3, 5, 8)] == [-9] * 3
    resumed, undisturbed = run(id, 0), run(f"{id}-whole", 0)
    assert (resumed.returncode, resumed.stdout) == (0, undisturbed.stdout)


@pytest.mark.slow
def test_a_service_that_is_killed_in_a_round_changes_no_bit(redis):
    def run(killed_in):
        model = {"w": np.zeros(3)}

        def train(turn):
            if (turn.round, turn.place) == killed_in:
                service.kill()
                service.start()
            return trainer(model)(turn)

        Study(client, model, "fedadam", clients=1000, per_round=4).run(5, train)
        return model["w"].tobytes()

    with Service(redis=redis.url) as service, Client(service.url) as client:
        assert run(killed_in=(3, 2)) == run(killed_in=None)


def test_real_clients_come_train_and_go_one_after_another(client, id):
    settings = {"id": id, "workers": {"mode": "population", "count": 2}}
    for name in range(1, 7):
        model = [np.zeros(1)]
        with LocalRounds(client, model, worker=name, **settings) as rounds:
            model[0] += name
            assert rounds.send().pending == bool(name % 2)
    rounds.pull()
    assert model[0].tolist() == [1.5 + 3.5 + 5.5]


def test_a_client_that_waits_gets_the_rounds_result(client, id):
    settings = {"id": id, "workers": {"mode": "population", "count": 2}}
    gone, staying = [np.zeros(1)], [np.zeros(1)]
    first = LocalRounds(client, gone, worker="a", **settings)
    second = LocalRounds(client, staying, worker="b", **settings)
    gone[0] += 2
    staying[0] += 4
    first.send()
    assert second.sync().applied
    assert (gone[0].tolist(), staying[0].tolist()) == ([2], [3])


@pytest.mark.parametrize(
    "wrong", [{"per_round": 0}, {"per_round": 1001}, {"dropout": 1}, {"seed": -1}, {"workers": {}}]
)
def test_bad_arguments_are_named(client, wrong):
    with pytest.raises(Invalid, match=next(iter(wrong))):
        Study(client, [np.zeros(1)], **SIZES | wrong)


def test_training_that_returns_its_weights_is_told_to_change_the_model(client):
    with pytest.raises(Invalid, match="in place"):
        Study(client, [np.zeros(1)], **SIZES).run(1, lambda turn: {"w": np.ones(1)})
