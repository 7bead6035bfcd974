"""Metrics count the store's sessions and bytes once, and answer while the store does not."""

import psutil
import pytest

from tests.operations.tools import connect, create, read_metrics
from tests.support.redis_servers import RedisServer, wait_until
from tests.support.service import Service

pytestmark = pytest.mark.slow

CAP = 200_000_000


def measured(http):
    """On a busy machine, a store that is up can take longer than a scrape waits."""
    found = {}
    wait_until(lambda: found.update(read_metrics(http)) or found["store_up"], "the store answers")
    return found


def test_two_processes_count_the_store_once_and_leave_it_out_while_it_is_down():
    with (
        RedisServer("--maxmemory", str(CAP)) as redis,
        Service("--workers", "2", redis=f"{redis.url}?socket_timeout=600") as service,
        connect(service) as http,
    ):
        before = measured(http)
        create(http, shards=2, params={"w": [0.5] * 200_000})
        create(http)
        after = measured(http)
        assert (before["sessions"], after["sessions"], after["store_cap_bytes"]) == (0, 2, CAP)
        assert 1_000_000 < after["store_used_bytes"] - before["store_used_bytes"] < CAP / 4

        process = psutil.Process(redis.pid)
        for fail in (process.suspend, redis.kill):
            fail()
            down = read_metrics(http)  # It would time out if it waited for the store.
            assert (down["store_up"], down["replies_total 201"]) == (0, 2)
            assert not {"sessions", "store_used_bytes", "store_cap_bytes"} & down.keys()
        redis.start()
        assert measured(http)["sessions"] == 0


def test_a_store_with_no_cap_shows_none(http):
    found = measured(http)
    assert found["store_used_bytes"] > 0
    assert "store_cap_bytes" not in found
