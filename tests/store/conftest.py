"""`journal` and `store` run a test on every kind of store."""

import asyncio
import sqlite3
from contextlib import ExitStack, closing, nullcontext
from functools import cache, partial

import pytest

from gradwire_service.store import journal_at
from tests.support.redis_servers import Cluster, RedisServer, SentinelGroup

QUICK = {"sqlite": nullcontext, "redis-7": RedisServer}
SLOW = {
    "redis-8": partial(RedisServer, program="redis-server-8"),
    "valkey": partial(RedisServer, program="valkey-server"),
    "sentinel": SentinelGroup,
    "cluster": Cluster,
}


class RedisStore:
    def __init__(self, servers):
        self.url = servers.url
        nodes = getattr(servers, "nodes", None) or [getattr(servers, "primary", servers)]
        self._clients = [node.client() for node in nodes]
        for client in self._clients:
            client.flushall()

    def contents(self):
        return sorted(key for client in self._clients for key in client.scan_iter())

    def lose_record(self, number):
        self._holder().hdel("gradwire:{ann:demo}", f"record:{number}" if number else "snapshot")

    def overwrite_record(self, number, data):
        self._holder().hset("gradwire:{ann:demo}", f"record:{number}", data)

    def lose_chunk(self, name):
        self._holder().delete(f"gradwire:{{ann:demo}}:chunk:{name}")

    def _holder(self):
        return next(client for client in self._clients if client.keys("gradwire:{ann:demo}"))


class SqliteStore:
    url = None

    def __init__(self, folder):
        self._path = folder / "gradwire.sqlite3"

    def contents(self):
        tables = self._run("SELECT name FROM sqlite_schema WHERE type = 'table'")
        return [row for (table,) in tables for row in self._run(f"SELECT * FROM {table}")]

    def lose_record(self, number):
        self._run("DELETE FROM records WHERE number = ?", number)

    def overwrite_record(self, number, data):
        self._run("UPDATE records SET data = ? WHERE number = ?", data, number)

    def lose_chunk(self, name):
        self._run("DELETE FROM chunks WHERE name = ?", name)

    def _run(self, statement, *values):
        with closing(sqlite3.connect(self._path)) as db, db:
            return db.execute(statement, values).fetchall()


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="session")
def _started():
    """Keeps each kind for the next file, since a Cluster or a Sentinel takes seconds to form."""
    with ExitStack() as stack:
        yield cache(lambda kind: stack.enter_context((QUICK | SLOW)[kind]()))


@pytest.fixture(
    scope="session", params=[*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def servers(request, _started):
    return _started(request.param)


@pytest.fixture
def store(servers, tmp_path):
    """An empty store, seen from behind the journal's back."""
    return RedisStore(servers) if servers else SqliteStore(tmp_path)


@pytest.fixture
async def connect(tmp_path):
    """Opens a journal, as another process would. Its wake-ups gather in `news`."""
    opened = []

    async def connect(url=None, folder=tmp_path):
        journal = journal_at(url, folder)
        journal.news = asyncio.Queue()
        await journal.open(journal.news.put_nowait)
        opened.append(journal)
        return journal

    yield connect
    for journal in opened:
        await journal.close()


@pytest.fixture
async def journal(store, connect):
    return await connect(store.url)
