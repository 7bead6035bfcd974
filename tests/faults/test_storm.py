"""A short fault run. The checks are in storm.py, which also makes long ones."""

import pytest

from tests.faults import storm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_each_gradient_counts_once_through_every_kind_of_fault(mode):
    figures = storm.run(mode, faults=24, seed=1)
    assert figures["faults"] == 24
    assert all(figures[kind] for kind in storm.SHARES)


def test_so_it_does_with_shards_on_a_cluster():
    figures = storm.run("sync", faults=12, seed=1, shards=4, cluster=True)
    assert all(figures[kind] for kind in storm.SHARES)
