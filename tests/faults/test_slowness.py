"""What keeps moving is not refused, however long it takes."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradwire_service.store import CHUNK_BYTES
from tests.faults.runs import Run, impatient
from tests.faults.test_kills import stored
from tests.faults.test_parts import PARTS, RAW, Upload
from tests.support.redis_relay import Relay
from tests.support.redis_servers import RedisServer, wait_until
from tests.support.service import Service

pytestmark = pytest.mark.slow

STAGED_SECONDS = 1
HASTY = f"""
import runpy
from gradwire_service.store import stored
stored.STAGED_SECONDS = {STAGED_SECONDS}
runpy.run_module("gradwire_service", run_name="__main__")
"""


def hasty(*flags, **store):
    """A service whose staged chunks expire within a second."""
    return Service(*flags, launcher=[sys.executable, "-c", HASTY], preload=True, **store)


@pytest.fixture(scope="module", params=["redis", "sqlite"])
def replicas(request, redis, tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    store = {"redis": redis.url} if request.param == "redis" else {"data": data}
    with hasty(**store) as first, hasty(**store) as second:
        yield first, second


def test_a_step_that_takes_longer_than_the_timeout_to_reach_redis_commits(client):
    with (
        RedisServer() as server,
        Relay(server) as relay,
        Service(redis=f"{relay.url}?socket_timeout=0.5") as service,
        impatient(service) as caller,
    ):
        run = Run(caller, 4_000_000).step()
        relay.rate = 10e6
        assert run.step().is_calm(client)


def test_an_upload_outlasts_the_lifetime_of_its_first_chunks(http, client, replicas):
    def slowly(body):
        for start in range(0, len(body), CHUNK_BYTES):
            yield body[start : start + CHUNK_BYTES]
            time.sleep(0.6 * STAGED_SECONDS)

    with impatient(replicas[0]) as caller:
        run = Run(caller, CHUNK_BYTES)
        body, url = run.gradient().tobytes(), f"{replicas[0].url}/v1/sessions/{run.id}/step"
        headers = RAW | {"Content-Length": str(len(body))}
        reply = http.post(url, params={"step": 0}, content=slowly(body), headers=headers)
        run.params += np.frombuffer(reply.raise_for_status().content, np.float32)
        run.steps += 1
        assert run.is_calm(client)


def test_a_step_in_parts_on_two_replicas_outlasts_it(http, client, replicas):
    with impatient(replicas[0]) as caller:
        upload = Upload(http, run := Run(caller))
        for index in range(PARTS):
            upload.put(replicas[index % 2], index)
            time.sleep(0.6 * STAGED_SECONDS)
        upload.take(upload.commit(replicas[0]).raise_for_status().content)
        assert run.is_calm(client)


def test_a_step_in_parts_goes_on_at_another_replica_after_the_first_gives_it_up(
    http, client, redis
):
    with (
        hasty("--max-stall-seconds", "0.25", redis=redis.url) as first,
        hasty(redis=redis.url) as second,
        impatient(second) as caller,
    ):
        upload = Upload(http, run := Run(caller).step())
        for index in range(PARTS):
            upload.put(second if index else first, index)
            time.sleep(0.9 * STAGED_SECONDS * bool(index))
        upload.take(upload.commit(second).raise_for_status().content)
        assert run.is_calm(client)


def test_parts_behind_a_slow_link_are_there_for_a_commit_at_another_replica(http, client, redis):
    size = CHUNK_BYTES // 4
    with Relay(redis) as relay, Service(redis=relay.url) as slow:
        run = Run(client, 16 * size).step()
        path, query = f"/v1/sessions/{run.id}", {"step": 1, "part_size": size}
        for index, part in enumerate(run.gradient().reshape(16, size)):
            url = f"{slow.url}{path}/parts/u/{index}"
            http.put(url, params=query, content=part.tobytes(), headers=RAW).raise_for_status()
            relay.rate = 4e6
        reply = http.post(f"{path}/step", params=query | {"upload": "u"})
        assert reply.raise_for_status().headers["gradwire-step"] == "2"


def test_a_gradient_that_waits_for_a_slower_worker_outlasts_it(replicas):
    workers = {"mode": "ssp", "count": 2, "max_lead": 1}
    with impatient(replicas[0]) as caller, ThreadPoolExecutor() as pool:
        fast = Run(caller, workers=workers, worker="fast").step()
        slow = Run(caller, workers=workers, worker="slow", id=fast.id)
        waiting = pool.submit(fast.step)
        time.sleep(2 * STAGED_SECONDS)
        assert not waiting.done()
        slow.step()
        assert waiting.result().session.info()["updates"] == 3


def test_a_slow_snapshot_outlasts_it():
    with (
        RedisServer() as server,
        Relay(server) as relay,
        hasty(redis=relay.url) as service,
        impatient(service) as caller,
    ):
        run = Run(caller, 2 << 20).step(6)
        assert not stored(run.id, server.url).snapshot_number
        relay.rate = 10e6
        run.step()
        wait_until(lambda: stored(run.id, server.url).snapshot_number, "it is written", 20)
        assert "A snapshot failed" not in service.log
