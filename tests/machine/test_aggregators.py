"""What must hold for every aggregator in the folder, so that a new one is tested by being there."""

import json
import tracemalloc
from abc import abstractmethod
from typing import Literal

import numpy as np
import pytest

from gradwire.protocol import buffers
from gradwire.protocol.errors import Conflict, Invalid, PluginFailed
from gradwire_service.optim.aggregator import BatchAggregator
from gradwire_service.optim.aggregators import AGGREGATORS
from gradwire_service.optim.options import Named
from gradwire_service.optim.registry import members_of
from gradwire_service.sessions import Checkpoint, vector_of
from gradwire_service.sessions.machine import checkpoints, commands, lifecycle, window
from gradwire_service.sessions.records.steps import Arrival
from gradwire_service.sessions.replica.room.footprints import extra_bytes
from tests.machine.journal import LIMITS, Journal, created, gradient_step
from tests.service.calls import open_file
from tests.service.test_checkpoints import rewritten

BATCH = [name for name, kind in AGGREGATORS.items() if issubclass(kind, BatchAggregator)]
GRADIENTS = np.random.default_rng(0).standard_normal((5, 6))


def session(reduce, **settings):
    descent = {"name": "sgd", "lr": 1}
    return Journal(created(shapes={"w": [2, 3]}, optimizer=descent, reduce=reduce, **settings))


def deltas(journal, gradients, weights=(1, 2, 3, 4, 5)):
    for values, weight in zip(gradients, weights, strict=False):
        result = journal.run(gradient_step(journal.live, values, weight=weight))
    return result.vector.packed.values


def checkpoint(journal):
    return b"".join(checkpoints.write(journal.live))


def imported(file):
    state, _ = lifecycle.imported(Checkpoint(memoryview(file), LIMITS))
    return Journal(lifecycle.as_new_session(state, "f" * 16, 0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", AGGREGATORS)
def test_a_round_a_window_and_a_resumed_window_agree(name, dtype):
    whole = deltas(session(name, dtype=dtype, accumulate=5), GRADIENTS)
    assert whole.dtype == dtype and np.isfinite(whole).all() and whole.any()

    deltas(begun := session(name, dtype=dtype, accumulate=5), GRADIENTS[:3])
    begun.load_snapshot()
    for resumed in (imported(checkpoint(begun)), begun):
        assert deltas(resumed, GRADIENTS[3:], (4, 5)).tobytes() == whole.tobytes()

    team = session(name, dtype=dtype, workers={"mode": "sync", "count": 5})
    for place in (3, 0, 4, 1, 2):
        step = gradient_step(team.live, GRADIENTS[place], worker=str(place), weight=place + 1)
        result = team.run(step)
    np.testing.assert_allclose(result.vector.packed.values, whole, rtol=1e-4)


@pytest.mark.parametrize("name", AGGREGATORS)
def test_a_gradient_of_weight_0_counts_for_nothing(name):
    with_it = deltas(session(name, accumulate=4), GRADIENTS[:4], (1, 2, 3, 0))
    np.testing.assert_allclose(with_it, deltas(session(name, accumulate=3), GRADIENTS[:3]))


@pytest.mark.parametrize("name", AGGREGATORS)
def test_the_memory_that_it_declares_covers_a_window(name):
    deltas(journal := session(name, accumulate=5), GRADIENTS[:4])
    journal.run(commands.Patch({"accumulate": 3}, limits=LIMITS))
    setup, held = journal.live.setup, journal.live.tensors.window
    declared = setup.aggregator.held_bytes(setup.sizes) + extra_bytes(journal.live)
    assert 0 < sum(vector.packed.values.nbytes for vector in held) <= declared


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", BATCH)
@pytest.mark.parametrize(("count", "size"), [(9, 20_000), (3, 500_000), (40, 20_000), (300, 10)])
def test_the_memory_that_it_declares_covers_its_work(name, dtype, count, size):
    """Each gradient lacks a tensor that the others have, so all must be copied."""
    shapes = {"w": [size], "a": [1], "b": [1]}
    state = created(shapes=shapes, dtype=dtype, reduce=name, accumulate=count)
    setup, rows = state.setup, np.random.default_rng(0).standard_normal((count, size))
    named = [{"w": row, "ab"[place % 2]: row[:1]} for place, row in enumerate(rows)]
    gradients = [vector_of(setup.layout, each, {}) for each in named]
    buffers.release()
    tracemalloc.start()
    try:
        window.combine(state, [Arrival("", 0, "", 0.0)] * count, gradients)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    declared = setup.aggregator.working_bytes(setup.sizes)
    assert peak <= declared, "raise its working_copies"
    assert setup.nbytes == setup.snapshot_bytes + declared


@pytest.mark.parametrize(
    ("result", "error"),
    [(np.full(6, np.nan), Invalid), (np.zeros(2), PluginFailed), (None, PluginFailed)],
)
def test_a_bad_result_names_its_aggregator_and_changes_nothing(result, error, monkeypatch):
    monkeypatch.setattr(AGGREGATORS["trimmed_mean"], "combine", lambda *_: result)
    with pytest.raises(error, match="trimmed_mean"):
        deltas(journal := session("trimmed_mean"), GRADIENTS)
    assert journal.live.ledger.step == 0


@pytest.mark.parametrize("name", ["taken", "Capital", None, "abstract"])
def test_a_member_that_could_not_be_chosen_stops_the_start(name):
    class Kind(Named):
        @abstractmethod
        def act(self): ...

    class First(Kind):
        name: Literal["taken"] = "taken"

        def act(self): ...

    body = {"name": name, "__annotations__": {"name": str}} if name else {}
    body |= {"__module__": __name__} | ({} if name == "abstract" else {"act": First.act})
    assert members_of(Kind) == {"taken": First}
    second = type("Second", (Kind,), body)
    with pytest.raises(TypeError, match=f"{second.__name__} (needs its own|must define act)"):
        members_of(Kind)


def test_a_running_window_cannot_be_given_weights_by_hand():
    file = checkpoint(session("mean"))
    ledger = json.loads(open_file(file)[1]["ledger"]) | {"window": {"weights": [0.0]}}
    with pytest.raises(Invalid, match="disagree"):
        imported(rewritten(file, {}, ledger=json.dumps(ledger)))


@pytest.mark.parametrize("name", BATCH)
def test_replay_takes_the_recorded_result_and_does_not_combine_again(name, monkeypatch):
    calls, combine = [], AGGREGATORS[name].combine
    monkeypatch.setattr(AGGREGATORS[name], "combine", lambda *a: calls.append(1) or combine(*a))
    deltas(session(name, accumulate=5), GRADIENTS)
    assert calls == [1]


@pytest.mark.parametrize("name", BATCH)
def test_what_cannot_work_is_refused_with_the_cause(name):
    with pytest.raises(Invalid, match=f"{name} cannot combine the hessian"):
        created(optimizer="newton", reduce=name)
    deltas(journal := session(name, accumulate=3), GRADIENTS[:2])
    with pytest.raises(Conflict, match="while gradients are accumulating"):
        journal.run(commands.Patch({"reduce": "mean"}, limits=LIMITS))
    with pytest.raises(Invalid, match="disagree"):
        imported(rewritten(checkpoint(journal), {"pending.1/w": None}))
