"""A step is decided again after its own commits. Those must not change what it is told."""

import numpy as np
import pytest
from msgspec.structs import replace

from gradwire.protocol.layout import Packed
from gradwire_service.sessions import Vector
from gradwire_service.sessions.machine import window
from gradwire_service.sessions.machine.commands import Leave, Now
from gradwire_service.sessions.machine.decide import effort
from gradwire_service.sessions.machine.state import LARGE
from gradwire_service.sessions.records.steps import Arrival
from tests.machine.journal import LIMITS, Journal, created, gradient_step


@pytest.mark.parametrize("limit", [{}, {"max_staleness": 0}])
def test_the_oldest_stamp_that_names_a_step_is_answered(limit):
    journal = Journal(created(workers={"mode": "async", **limit}))
    late = gradient_step(journal.live, [1.0], worker="b", stamp=journal.live.ledger.stamp)
    for number in range(255):
        journal.run(gradient_step(journal.live, [number], worker="a"))
    result = journal.run(replace(late, fields=late.fields.model_copy(update={"step": None})))
    assert result.receipt.applied == (not limit)


def test_a_newcomer_is_not_late_because_another_was_forgotten_for_it():
    journal = Journal(created(workers={"mode": "async"}))
    newcomer, second = (gradient_step(journal.live, [1.0], worker=name) for name in "xy")
    for name in "abcde":
        journal.run(gradient_step(journal.live, [1.0], worker=name))
        journal.run(Leave(name, limits=LIMITS))
    assert journal.run(newcomer).receipt.applied
    assert "a" not in journal.live.ledger.members
    assert not journal.run(second).receipt.applied


def test_only_the_step_that_closes_a_round_counts_as_large_work():
    journal = Journal(created(optimizer="lamb", workers={"mode": "sync", "count": 3, "quorum": 2}))
    steps = [gradient_step(journal.live, [1.0], worker=name) for name in "ab"]
    for step in steps:
        assert effort(journal.live, step, Now(0, 0)) < LARGE
        journal.run(step)
    waiting = replace(steps[0], gradient=None)
    assert effort(journal.live, waiting, Now(0, 0)) < LARGE
    assert effort(journal.live, waiting, Now(5, 5)) >= LARGE


@pytest.mark.parametrize(("down", "is_large"), [("int8", False), ("low_rank", True)])
def test_coding_whole_tensors_counts_as_large_work(down, is_large):
    state = created(wire={"down": down})
    assert (effort(state, gradient_step(state, [1.0]), Now(0, 0)) >= LARGE) == is_large


def test_a_weight_that_cancels_the_staleness_leaves_the_gradient_as_it_came():
    """The sum is then the gradient's own values, beside a Hessian that is scaled."""
    groups = [{"match": ["buffer"], "average": True}]
    shapes = [{"name": name, "shape": [1]} for name in ("w", "buffer")]
    state = created(shapes=shapes, optimizer="newton", reduce="sum", groups=groups)
    packed = Packed(state.setup.layout.everything, np.array([1.0, 6.0]))
    arrival = Arrival("", 0, "", 0.0, weight=2, scale=0.5)
    combined, _ = window.combine(state, [arrival], [Vector(packed, {"hessian": np.eye(2)})])
    assert (combined.packed.values.tolist(), packed.values.tolist()) == ([1, 3], [1, 6])
