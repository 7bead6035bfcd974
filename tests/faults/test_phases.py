"""Each victim at each phase of a sharded commit. `phases.py` has the checks, and tries them all."""

import itertools

import pytest

from tests.faults.phases import KILLED, Fault

pytestmark = pytest.mark.slow

# Between one slice's command and the other's, where there are two.
MOMENTS = [("after", "stage"), ("after", "mail"), ("after", "propose"), ("before", "commit")]
MOMENTS += [("after", "commit"), ("before", "snapshot")]
ACTIONS = itertools.cycle(["lone", "round", "lone", "round", "lone"])
FAULTS = [Fault(next(ACTIONS), victim, *moment) for victim in KILLED for moment in MOMENTS]
FAULTS += [
    Fault("round", "coordinator", "before", "commit", 3),  # The round is full, and still open.
    Fault("params", "coordinator", "after", "propose"),
    Fault("restore", "coordinator", "after", "propose"),
    Fault("restore", "worker", "before", "commit"),
    Fault("lone", "paused keeper", "before", "mail", 3),
    Fault("lone", "paused coordinator", "after", "propose"),
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: " ".join(map(str, fault)))
def test_a_run_ends_on_the_bits_of_an_unsharded_one(rig, fault):
    assert any(rig.check(fault) for _ in range(50))
