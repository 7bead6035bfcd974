from contextlib import ExitStack

import pytest

from tests.quotas.tools import LOWERED, QUOTAS, Name, RedisStore, SqliteStore, tokens
from tests.support.redis_servers import RedisServer
from tests.support.service import Service

LIMITS = "--max-in-flight-bytes", "64000000", "--max-cache-bytes", "200000000"


@pytest.fixture(scope="package", params=["redis", "sqlite"])
def store(request, tmp_path_factory):
    """This Redis has no cap, and SQLite's is its disk."""
    if request.param == "sqlite":
        yield SqliteStore(tmp_path_factory.mktemp("quotas"))
    else:
        with RedisServer() as server:
            yield RedisStore(server)


@pytest.fixture(scope="package")
def replicas(store):
    """On the second, the name `lowered` has far less."""
    with (
        Service(*LIMITS, env=tokens(QUOTAS), **store.options) as first,
        Service(*LIMITS, env=tokens(QUOTAS | LOWERED), **store.options) as second,
    ):
        yield first, second


@pytest.fixture
def as_name(replicas):
    """The name's sessions are deleted afterwards."""
    with ExitStack() as stack:
        yield lambda name, replica=0: stack.enter_context(Name(replicas[replica], name))
