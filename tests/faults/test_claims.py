"""What a process holds in a capped store is given back promptly, and asked for cheaply."""

import asyncio

import numpy as np
import pytest

from gradwire import StoreFull
from gradwire_service.sessions import Limits, Replica
from gradwire_service.sessions.replica.payloads import Payload
from gradwire_service.sessions.replica.room import promises
from gradwire_service.sessions.replica.room.space import Claim, spare
from gradwire_service.store import SessionKey, journal_at, stored
from tests.faults.runs import Run, impatient
from tests.support.redis_relay import Relay
from tests.support.redis_servers import DURABLE, RedisServer, wait_until
from tests.support.service import Service

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

CLAIMS, KEY = "gradwire:{index}:claims", SessionKey("", "new")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server():
    with RedisServer("--maxmemory", "48mb", *DURABLE) as server:
        yield server


@pytest.fixture
async def replica(server):
    replica = Replica(journal := journal_at(server.url, None), Limits(1 << 30, 1 << 30))
    await journal.open(replica.hear)
    yield replica
    await journal.close()


@pytest.mark.parametrize("rate", [8e6, 1e6], ids=["finished", "withdrawn"])
def test_a_graceful_stop_leaves_no_claim_and_no_staged_chunk(server, rate):
    with Relay(server) as relay, Service(redis=relay.url) as service, impatient(service) as caller:
        admin, run = server.client(), Run(caller, 250_000).step(15)
        relay.rate = rate
        run.step()  # With the first parameters, the journal now has 17 MB, and a snapshot is due.
        wait_until(lambda: admin.exists(CLAIMS), "a snapshot is under way", 5)
        service.terminate()
        assert not admin.exists(CLAIMS)
        assert {admin.ttl(chunk) for chunk in admin.keys("*:chunk:*")} == {-1}


async def test_what_could_not_be_given_back_is_given_back_after_a_restart(server, replica):
    journal = replica.journal
    async with Claim(journal.accounts, KEY, "a", 1), Payload(journal, KEY) as payload:
        await payload.add({"values": np.zeros(1 << 20, np.uint8)})
        await payload.staged()
        assert 0 < server.client().ttl(CLAIMS) <= 10
        server.kill()
    server.start()
    assert server.client().keys()
    await asyncio.to_thread(wait_until, lambda: not server.client().keys(), "no key is left", 3)


async def test_a_claim_lasts_while_its_process_holds_it(replica, monkeypatch):
    monkeypatch.setattr(stored, "CLAIM_SECONDS", 0.6)
    async with Claim(accounts := replica.journal.accounts, KEY, "a", 1):
        await asyncio.sleep(0.9)
        assert (await accounts.space(KEY)).claims == {"a": 1}


def scripts_run(server):
    stats = server.client().info("commandstats")
    return sum(figures["calls"] for name, figures in stats.items() if "eval" in name)


@pytest.fixture
def sessions(server):
    """Forty small sessions with short journals, which no process serves any more."""
    with Service(redis=server.url) as service, impatient(service) as caller:
        return [Run(caller, 1000).step() for _ in range(40)]


async def grow(replica, nbytes):
    async with replica.promises.growing(KEY, nbytes, 0):
        pass


async def test_only_a_large_growth_waits_for_older_sessions_to_get_promises(
    server, sessions, replica
):
    accounts = replica.journal.accounts
    server.client().delete(*(f"gradwire:{{index}}:{k}" for k in ("promises", "owed", "largest")))
    await grow(replica, 100_000)
    assert (await accounts.space(KEY)).unpromised == len(sessions)
    await grow(replica, 100_000)
    assert (await accounts.space(KEY)).unpromised == 0


async def test_one_survey_serves_several_growths_near_the_cap(
    server, sessions, replica, monkeypatch
):
    monkeypatch.setattr(promises, "_REST_PER_SURVEY", 10_000)
    accounts = replica.journal.accounts
    await accounts.claim(KEY, "nearly all", spare(await accounts.space(KEY)))
    await grow(replica, 1000)
    space = await accounts.space(KEY)
    await accounts.claim(KEY, "the rest", max(0, spare(space)) + 20_000)
    await grow(replica, 1000)
    before = scripts_run(server)
    await grow(replica, 1000)
    assert scripts_run(server) - before < len(sessions)
    with pytest.raises(StoreFull):
        await grow(replica, 1 << 20)


async def test_no_room_is_lent_until_sessions_from_before_the_cap_have_promises(server, replica):
    with server.client() as admin, Service(redis=server.url) as service:
        admin.config_set("maxmemory", 0)
        with impatient(service) as caller:
            Run(caller)
    server.client().config_set("maxmemory", "48mb")
    assert not await replica.room.take(KEY, 1)
    await replica.tidy()
    await asyncio.to_thread(wait_until, lambda: replica.room.is_surveyed, "it has a promise")
    assert await replica.room.take(KEY, 1)
    assert (await replica.room.measure(KEY)).unpromised == 0
