"""A slow link to Redis is not a dead one, and a dead one is not waited for."""

import asyncio
import os
import signal

import pytest

from gradwire.protocol.errors import Unavailable
from gradwire_service.store import CHUNK_BYTES
from tests.store.records import KEY, LISTING, event, fetch, noise, stage, start
from tests.support.redis_relay import Relay
from tests.support.redis_servers import RedisServer

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


async def test_chunks_that_take_longer_than_the_timeout_arrive(server, connect):
    contents = [noise(CHUNK_BYTES, seed) for seed in range(16)]
    with Relay(server, rate=8e6) as relay:
        journal = await connect(f"{relay.url}?socket_timeout=0.5")
        await start(journal)
        staged = await asyncio.gather(
            *(stage(journal, **{f"n{i}": c}) for i, c in enumerate(contents))
        )
        reading = asyncio.gather(*(fetch(journal, chunks) for chunks in staged))
        for number in range(1, 4):
            assert await journal.append(KEY, event(number), LISTING, wake=False)
        assert await reading == contents
    assert server.client().info("commandstats")["cmdstat_set"]["calls"] <= 16 + 2  # The index's.


async def test_a_large_record_that_takes_longer_than_the_timeout_arrives(server, connect):
    large = event(1, header=noise(3 << 20))
    with Relay(server, rate=2e6) as relay:
        journal = await connect(f"{relay.url}?socket_timeout=0.5")
        await start(journal)
        await asyncio.gather(journal.append(KEY, large, LISTING, wake=False), journal.ping())
        assert (await journal.read(KEY, 0)).records == [large]


async def test_a_redis_that_freezes_in_a_slow_transfer_times_out(server, connect):
    with Relay(server, rate=1e6) as relay:
        journal = await connect(f"{relay.url}?socket_timeout=0.5")
        staging = asyncio.create_task(stage(journal, a=noise(CHUNK_BYTES), b=noise(CHUNK_BYTES)))
        await asyncio.sleep(0.8)
        os.kill(server.pid, signal.SIGSTOP)
        with pytest.raises(Unavailable, match=r"no answer in 0\.5 s"):
            await staging


async def test_one_deaf_connection_times_out_though_the_server_answers_on_others(server, connect):
    with Relay(server) as relay:
        journal = await connect(f"{relay.url}?socket_timeout=0.2")
        await stage(journal, a=b"1")
        relay.forget_connections()
        await asyncio.to_thread(server.client().client_kill_filter, _id=_shared_link(server))
        with pytest.raises(Unavailable, match="no answer"):
            await stage(journal, b=b"2")
        assert await fetch(journal, await stage(journal, b=b"2")) == b"2"


def _shared_link(server):
    return next(c["id"] for c in server.client().client_list() if c["cmd"] == "get")
