"""The rules that record state, in the state machine. Its `Journal` checks replay at each event."""

import tracemalloc

import numpy as np
import pytest

from gradwire.protocol.errors import Conflict, Invalid, TooLarge
from gradwire_service.sessions import Limits, read_setup
from gradwire_service.sessions.machine import commands
from gradwire_service.sessions.machine.apply import apply
from gradwire_service.sessions.machine.decide import decide
from gradwire_service.sessions.records.ledger import Ledger
from tests.machine.journal import LIMITS, Journal, created, gradient_step

pytestmark = pytest.mark.slow

SHAPES = {"matrix": [4, 3], "bias": [3], "scalar": [], "empty": [0, 2]}
SOAP = {"name": "soap", "lr": 0.1, "precondition_frequency": 2}
PRODIGY = {"name": "prodigy", "d0": 0.01}
FEATURES = {
    "window": {"accumulate": 2, "ema": 0.5, "clip": {"value": 1, "norm": 2}},
    "bounds": {"bounds": {"matrix": [-0.05, 0.05]}, "stop": {"max_steps": 100}},
    "hunt": {"schedule": {"name": "hunt", "probe_steps": 3, "max_probes": 2}},
    "warm-up": {"schedule": {"name": "cosine", "warmup_steps": 3, "total_steps": 20}},
    "trimmed": {"reduce": "trimmed_mean", "accumulate": 3},
    "mixed": {"groups": [{"match": ["bias"], **PRODIGY}, {"match": ["scalar"], **SOAP}]},
}


def params_of(state):
    return state.tensors.optimizer.params.copy()


def train(journal, steps):
    for step in steps:
        gap = params_of(journal.live) - 1
        noise = np.random.default_rng(step).normal(0, 0.3, gap.size)
        journal.run(gradient_step(journal.live, gap + noise, loss=float(gap @ gap)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("optimizer", [SOAP, PRODIGY], ids=lambda rule: rule["name"])
def test_replay_keeps_up_with_every_feature(optimizer, feature, dtype):
    journal = Journal(created(shapes=SHAPES, optimizer=optimizer, dtype=dtype, **FEATURES[feature]))
    train(journal, range(9))
    journal.load_snapshot()
    train(journal, range(9, 18))
    assert params_of(journal.replayed).tobytes() == params_of(journal.live).tobytes()
    assert params_of(journal.live).mean() > 0.01


def test_replay_keeps_up_with_changes_of_rule_and_of_the_states_shapes():
    journal = Journal(created(shapes=SHAPES, optimizer=SOAP))
    for optimizer in {"max_precondition_dim": 3}, PRODIGY, {"d_coef": 2}, "adam", SOAP:
        train(journal, range(3))
        journal.run(commands.Patch({"optimizer": optimizer}, limits=LIMITS))
    train(journal, range(3))
    assert journal.replayed.tensors.optimizer.arrays()["step"].tolist() == [3] * 4


def test_prodigy_needs_the_parameters_and_soap_only_for_its_decay():
    def first_step(optimizer):
        state = created(shapes={"w": [2, 2]}, optimizer=optimizer)._replace(ledger=Ledger())
        return decide(state, gradient_step(state, np.ones(4)), commands.Now(0, 0))

    assert first_step(SOAP | {"weight_decay": 0}).event.outcome.result == "updated"
    for optimizer in SOAP, PRODIGY:
        with pytest.raises(Conflict, match="PUT its params first"):
            first_step(optimizer)


def test_groups_that_disagree_on_prodigys_estimate_are_refused():
    groups = [{"match": ["bias"], "d_coef": 2}]
    with pytest.raises(Invalid, match="need the same d_coef"):
        created(shapes=SHAPES, optimizer=PRODIGY, groups=groups)
    journal = Journal(created(shapes=SHAPES, optimizer=PRODIGY))
    with pytest.raises(Invalid, match="need the same d_coef"):
        journal.run(commands.Patch({"groups": groups}, limits=LIMITS))


def test_bases_that_would_not_fit_are_refused_at_creation():
    creation, limits = {"shapes": {"table": [9000, 8]}}, Limits(1 << 30, 1 << 30)
    with pytest.raises(TooLarge, match="max_cache_bytes"):
        read_setup(creation | {"optimizer": "soap"}, limits)
    narrow = {"name": "soap", "max_precondition_dim": 1000}
    assert read_setup(creation | {"optimizer": narrow}, limits).nbytes < 20 << 20


@pytest.mark.parametrize("shape", [[300, 300], [300, 4], [40, 30, 3, 3], [50_000]], ids=str)
def test_soap_keeps_within_the_memory_that_it_declares(shape):
    def step(state):
        command = gradient_step(state, gradients[state.ledger.step])
        transition = apply(state, decide(state, command, commands.Now(0, 0)).event)
        transition.work()
        return transition.state

    gradients = np.random.default_rng(0).standard_normal((3, np.prod(shape)), np.float32)
    settings = {"shapes": {"w": shape}, "optimizer": SOAP, "dtype": "float32"}
    step(created(**settings))  # Loads the kernels.
    tracemalloc.start()
    try:
        state = step(step(step(created(**settings))))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert state.setup.nbytes / 5 < peak < state.setup.nbytes
