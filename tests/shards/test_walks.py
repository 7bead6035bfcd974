"""A sharded session gives the bits of one without shards, whatever is done to both."""

import pytest

from tests.shards.walk import walk
from tests.support.service import Service

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_sqlite():
    """Two processes on one folder."""
    with Service() as first, Service(data=first.folder / "data") as second:
        yield first, second


@pytest.mark.parametrize("seed", [1, 5, 7, 9, 18, 28, 47])
def test_on_redis(urls, seed):
    assert walk(urls, seed)["step", False]


@pytest.mark.parametrize(("processes", "seed"), [(1, 12), (2, 13)])
def test_on_sqlite(on_sqlite, processes, seed):
    assert walk([each.url for each in on_sqlite[:processes]], seed)["step", False]
