"""A short fault run. The checks are in storm.py, which also makes long ones."""

import pytest

from tests.faults import storm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_each_gradient_counts_once_through_every_kind_of_fault(mode):
    figures = storm.run(mode, faults=24, seed=1)
    assert figures["faults"] == 24
    assert all(figures[kind] for kind in storm.SHARES)
