"""One Redis that is full, down, frozen, demoted, or written by a newer Gradwire."""

import asyncio
import os
import signal
from contextlib import suppress

import pytest

from gradwire.protocol.errors import GradwireError, StoreFull, Unavailable
from gradwire_service.store import Listing, SessionKey
from gradwire_service.store.redis import index
from tests.store.records import (
    KEY,
    LISTING,
    event,
    fetch,
    free_bytes,
    next_news,
    noise,
    snapshot,
    stage,
    start,
)
from tests.support.ports import free_port
from tests.support.redis_servers import DURABLE, RedisServer, wait_until

pytestmark = pytest.mark.anyio

SLOW_PROGRAMS = [
    pytest.param(p, marks=pytest.mark.slow) for p in ("redis-server-8", "valkey-server")
]


@pytest.fixture
def server():
    with RedisServer(*DURABLE) as server:
        yield server


@pytest.fixture
async def journal(server, connect):
    return await connect(server.url)


@pytest.mark.parametrize("program", ["redis-server", *SLOW_PROGRAMS])
async def test_a_full_redis_refuses_growth_but_can_be_read_and_emptied(connect, program):
    with RedisServer(program=program) as server:
        journal, admin = await connect(server.url), server.client()
        await start(journal, 1)
        assert await free_bytes(journal) is None
        admin.config_set("maxmemory", 64 << 20)
        room = await free_bytes(journal)
        chunks = await stage(journal, big=noise(8 << 20))
        assert await free_bytes(journal) <= room - (7 << 20)
        await journal.append(KEY, event(2, chunks=chunks), LISTING, wake=False)

        latest = snapshot(2, chunks=await stage(journal, small=b"1", spare=b"2"))
        admin.config_set("maxmemory", 1)
        assert await free_bytes(journal) == 0
        for growth in (
            stage(journal, a=b"1", b=b"2"),
            journal.append(KEY, event(3), LISTING, wake=False),
            journal.create(SessionKey("ann", "new"), snapshot(0), LISTING),
        ):
            with pytest.raises(StoreFull):
                await growth
        await journal.ping()
        assert await fetch(journal, chunks) == noise(8 << 20)
        assert await journal.summaries("ann", "", 5) == [("demo", b"summary")]
        assert await journal.renew(KEY, ["small"]) == []
        assert admin.ttl("gradwire:{ann:demo}:chunk:small") > 0
        assert await journal.compact(KEY, latest)
        assert (await journal.read(KEY, None)).snapshot == latest
        assert await journal.delete(KEY)
        assert admin.keys() == []


async def test_a_killed_redis_is_unavailable_and_then_has_all_that_it_answered(server, journal):
    await start(journal)
    chunks = await stage(journal, a=b"1", b=b"2")
    await journal.append(KEY, event(1, chunks=chunks), LISTING, wake=False)
    server.kill()
    for call in (
        journal.ping(),
        journal.append(KEY, event(2), LISTING, False),
        fetch(journal, chunks),
    ):
        with pytest.raises(Unavailable, match="Cannot reach"):
            await call
    server.start()
    assert await journal.append(KEY, event(2), LISTING, wake=False)
    assert await fetch(journal, chunks) == b"12"


async def test_a_restart_between_calls_costs_no_error(server, journal, connect):
    await start(journal)
    chunks = await stage(journal, **dict.fromkeys("abcd", b"1"))
    server.kill()
    server.start()  # The event loop has not run, so every connection still looks open.
    appending = journal.append(KEY, event(1), LISTING, wake=False)
    assert await asyncio.gather(appending, fetch(journal, chunks)) == [True, b"1111"]
    assert await next_news(journal) is None
    await (await connect(server.url)).delete(KEY)
    assert await next_news(journal) == KEY


@pytest.mark.slow
async def test_a_frozen_redis_times_out_for_all_who_wait(server, connect):
    journal = await connect(f"{server.url}?socket_timeout=1")
    await start(journal)
    os.kill(server.pid, signal.SIGSTOP)
    calls = [stage(journal, **{f"n{i}": bytes(1 << 20)}) for i in range(50)]
    calls += [journal.append(KEY, event(1), LISTING, wake=False)]
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(outcome, Unavailable) and "no answer in 1 s" in outcome.detail
    await asyncio.sleep(1.5)  # The subscription's heartbeat goes unanswered too.
    os.kill(server.pid, signal.SIGCONT)
    assert await journal.append(KEY, event(1), LISTING, wake=False)
    assert await next_news(journal) is None


async def test_a_redis_that_cannot_save_refuses_writes_until_it_can(server, journal):
    admin, obstacle = server.client(), server.dir / "dump.rdb"
    await start(journal)
    obstacle.mkdir()
    admin.config_set("save", "3600 1")
    admin.bgsave()
    wait_until(lambda: admin.info()["rdb_last_bgsave_status"] == "err", "the save fails")
    with pytest.raises(Unavailable, match="MISCONF"):
        await journal.append(KEY, event(1), LISTING, wake=False)
    obstacle.rmdir()
    admin.save()
    assert await journal.append(KEY, event(1), LISTING, wake=False)


async def test_compaction_leaves_only_the_fields_that_are_needed(server, journal):
    await start(journal, 503)
    assert await journal.compact(KEY, snapshot(502))
    fields = {field for field in server.client().hkeys("gradwire:{ann:demo}") if b":" in field}
    assert fields == {b"commit:502", b"commit:503", b"record:503"}


async def test_sweeps_that_keep_failing_do_not_pile_up_work(server, journal, monkeypatch):
    monkeypatch.setattr(index, "GRACE_MILLISECONDS", 0)
    await start(journal, listing=Listing(b"", 0.1))
    server.client().hset("gradwire:{ann:demo}", "format", 2)
    await asyncio.sleep(0.11)
    for _ in range(5):
        with pytest.raises(GradwireError, match="format 2"):
            await journal.sweep()
    assert server.client().zcard("gradwire:{index}:due") == 2


async def test_a_demoted_primary_answers_for_no_session(server, journal):
    await start(journal)
    server.client().replicaof("127.0.0.1", free_port())
    for call in (
        journal.ping(),
        journal.read(KEY, 0),
        journal.append(KEY, event(1), LISTING, False),
    ):
        with pytest.raises(Unavailable, match="READONLY"):
            await call
    server.client().replicaof("NO", "ONE")
    assert await journal.append(KEY, event(1), LISTING, wake=False)


async def test_a_newer_format_is_refused_untouched(server, journal, connect):
    admin = server.client()
    await start(journal, 1)
    admin.hset("gradwire:{ann:demo}", "format", 2)
    admin.set("gradwire:{index}:format", 2)
    changes = admin.info()["rdb_changes_since_last_save"]
    for call in (
        connect(server.url),
        journal.read(KEY, None),
        journal.append(KEY, event(2), LISTING, wake=False),
        journal.compact(KEY, snapshot(1)),
        journal.create(KEY, snapshot(0), LISTING),
        journal.delete(KEY),
        journal.sweep(),
    ):
        with pytest.raises(GradwireError, match=r"format 2.*upgrade"):
            await call
    assert admin.info()["rdb_changes_since_last_save"] == changes


async def test_a_session_that_the_index_lost_is_listed_again_once_loaded(server, journal):
    await start(journal)
    server.client().delete("gradwire:{index}:sessions")
    await journal.read(KEY, None)
    assert await journal.count() == 1


class Crash(BaseException):
    pass


CHANGES = {
    "create": lambda journal: journal.create(KEY, snapshot(0), LISTING),
    "delete": lambda journal: journal.delete(KEY),
    "expire": lambda journal: journal.append(KEY, event(1), Listing(b"", 0.001), wake=False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("commands", range(1, 7))
async def test_a_crash_at_any_command_neither_hides_a_session_nor_leaves_keys(
    server, journal, connect, monkeypatch, change, commands
):
    monkeypatch.setattr(index, "GRACE_MILLISECONDS", 0)
    if change != "create":
        await start(journal)
    doomed = await connect(server.url)
    call, lives = doomed._client.call, iter(range(commands))

    async def call_until_crash(*args):
        if next(lives, None) is None:
            raise Crash
        return await call(*args)

    monkeypatch.setattr(doomed._client, "call", call_until_crash)
    with suppress(Crash):
        await CHANGES[change](doomed)
    await asyncio.sleep(0.005)
    live = await journal.read(KEY, 0) is not None
    assert not live or await journal.summaries("ann", "", 1) == [("demo", b"summary")]
    await journal.sweep()
    assert server.client().dbsize() == (3 if live else 0)


async def test_a_new_cap_closes_the_connections_whose_buffers_would_fill_it(server, connect):
    journal, admin = await connect(server.url), server.client()
    await start(journal)
    await asyncio.gather(*(stage(journal, **{f"n{n}": noise(1 << 20)}) for n in range(12)))

    def writers():
        return sum(client["cmd"] == "set" for client in admin.client_list())

    assert writers() >= 12
    admin.config_set("maxmemory", 48 << 20)
    await free_bytes(journal)
    await asyncio.to_thread(wait_until, lambda: writers() == 2, "two are left", 5)
