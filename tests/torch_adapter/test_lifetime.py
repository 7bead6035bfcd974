"""What becomes of a session when its optimizer, or its script, ends."""

import gc
import sys
import time
from pathlib import Path

import pytest

from gradwire import Conflict, NotFound
from gradwire.torch import RemoteOptimizer
from tests.support import preloaded
from tests.torch_adapter.twins import perceptron

DAY = 86_400
EXAMPLES = Path(__file__).parents[2] / "examples"


def make(client, **arguments):
    return RemoteOptimizer(perceptron().parameters(), client=client, **arguments)


def ids(client):
    return {session["id"] for session in client.sessions()}


@pytest.mark.parametrize(
    ("arguments", "ttl", "is_kept"),
    [({}, 3 * DAY, False), ({"id": "kept"}, 30 * DAY, True), ({"ttl_seconds": None}, None, True)],
)
def test_closing_deletes_only_a_session_that_nobody_asked_to_keep(client, arguments, ttl, is_kept):
    optimizer = make(client, **arguments)
    assert optimizer.session().settings["ttl_seconds"] == ttl
    optimizer.close()
    optimizer.close()
    assert (optimizer.id in ids(client)) == is_kept


def test_a_sweep_leaves_its_last_session_and_those_in_use(client):
    in_use, dropped = make(client), []
    for _ in range(3):
        dropped.append(make(client).id)
        gc.collect(1)
    assert ids(client) & {in_use.id, *dropped} == {in_use.id, dropped[-1]}


@pytest.mark.slow
def test_a_session_outlasts_any_pause_and_expires_after_its_optimizer(client):
    optimizer = make(client, ttl_seconds=4)
    session = optimizer.session()
    time.sleep(5)
    assert session.info()["updated_at"] > session.settings["created_at"]
    del optimizer
    gc.collect()
    with pytest.raises(NotFound):
        for _ in range(600):
            session.info()
            time.sleep(0.1)


def test_a_name_that_another_run_has_is_refused(client):
    make(client, id="taken")
    with pytest.raises(Conflict):
        make(client, id="taken", optimizer="sgd")


@pytest.mark.slow
def test_the_example_learns_and_leaves_a_session_that_expires(service, client, monkeypatch):
    monkeypatch.setenv("GRADWIRE_URL", service.url)
    before = ids(client)
    command = [sys.executable, EXAMPLES / "torch_training.py"]
    output = preloaded.output_of(command, preloaded.TORCH)
    assert float(output.split()[-1]) > 0.95
    (id,) = ids(client) - before
    assert client.session(id).settings["ttl_seconds"] == 3 * DAY


@pytest.mark.slow
def test_the_workers_example_ends_on_the_same_weights(service, monkeypatch):
    monkeypatch.setenv("GRADWIRE_URL", service.url)
    command = [sys.executable, EXAMPLES / "torch_workers.py"]
    output = preloaded.output_of(command, preloaded.TORCH)
    first, second = (line.split(": ")[1] for line in output.splitlines())
    assert first == second == "weights [2.0, -3.0]"
