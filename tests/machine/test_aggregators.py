"""What must hold for every aggregator in the folder, so that a new one is tested by being there."""

import numpy as np
import pytest

from gradwire.protocol.errors import Conflict, Invalid
from gradwire_service.optim.aggregator import BatchAggregator
from gradwire_service.optim.aggregators import AGGREGATORS
from gradwire_service.sessions import Checkpoint
from gradwire_service.sessions.machine import checkpoints, commands, lifecycle
from gradwire_service.sessions.replica.room.footprints import extra_bytes
from tests.machine.journal import LIMITS, Journal, created, gradient_step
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
    state = lifecycle.imported(Checkpoint(memoryview(file), LIMITS))
    return Journal(lifecycle.newborn(state, "f" * 16, 0))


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
    journal.run(commands.Patch({"accumulate": 2}, limits=LIMITS))
    setup, held = journal.live.setup, journal.live.tensors.window
    declared = setup.aggregator.held_bytes(setup.sizes) + extra_bytes(journal.live)
    assert 0 < sum(vector.packed.values.nbytes for vector in held) <= declared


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


@pytest.mark.parametrize(("fraction", "mean"), [(0, 22.2), (0.19, 22.2), (0.2, 3), (0.49, 2)])
def test_the_trimmed_mean_by_its_definition(fraction, mean):
    journal = session({"name": "trimmed_mean", "fraction": fraction}, accumulate=5)
    gradients = np.outer([2, 101, 1, 6, 1], [1, -1, 0, 1, 1, 1])
    np.testing.assert_allclose(deltas(journal, gradients)[:3], [-mean, mean, 0])
