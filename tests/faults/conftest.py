from contextlib import ExitStack

import pytest

from tests.faults.phases import Rig
from tests.support.redis_servers import DURABLE, RedisServer
from tests.support.service import Service


@pytest.fixture(scope="module")
def _deployment():
    with (
        RedisServer(*DURABLE) as store,
        Service(redis=store.url) as first,
        Service(redis=store.url) as second,
    ):
        yield store, [first, second]


@pytest.fixture
def store(_deployment):
    """A durable Redis that a test may harm."""
    return _deployment[0]


@pytest.fixture
def replicas(_deployment):
    """Two replicas on `store`. One that a test has stopped runs again for the next."""
    for replica in _deployment[1]:
        if replica.status_of("/healthz") is None:
            replica.restart()
    return _deployment[1]


@pytest.fixture(scope="session")
def _rig():
    with ExitStack() as stack:
        yield Rig(stack)


@pytest.fixture
def rig(_rig):
    """For sharded sessions: a durable Redis, two replicas behind taps, and a third."""
    _rig.revive()
    return _rig
