"""Slices belong to their session: they come and go with it, and are seen only through it."""

import sqlite3
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import httpx
import numpy as np
import pytest
import safetensors.numpy

from gradwire import Client, Invalid, TooLarge, Unavailable
from tests.service.calls import RAW, bits, new_id, open_file, random_tensors
from tests.support.redis_servers import Cluster, wait_until
from tests.support.service import Service

pytestmark = pytest.mark.slow

SHAPES = {"table": (301, 200), "bias": (1001,)}
START = random_tensors(SHAPES, "float32", 0)
OURS, THEIRS = "ours-0123456789", "theirs-0123456789"
ENV = {"GRADWIRE_TOKENS": f"us:{OURS},them:{THEIRS}", "GRADWIRE_MAX_SESSIONS": "2"}
MORTAL = """
import os, runpy
from gradwire_service.sessions.replica.shards.shards import Shards
from gradwire_service.store import stored

async def create_or_die(self, key, state, setup, params, create=Shards._create):
    if key.id == "fatal" and setup.shard == 2:
        os._exit(1)
    await create(self, key, state, setup, params)

def creating(self, session, *rest, creating=Shards.creating):
    stored.STAGED_SECONDS = 1 if session.key.id == "fatal" else stored.STAGED_SECONDS
    return creating(self, session, *rest)

Shards._create, Shards.creating = create_or_die, creating
runpy.run_module("gradwire_service", run_name="__main__")
"""


class Deployment(NamedTuple):
    replicas: list[Service]
    """The first dies half way through making a session called "fatal"."""
    names: Callable[[], list[str]]
    """Those of all that the store holds for any session or slice."""

    def client(self, *places, token=OURS, **options):
        urls = [self.replicas[place].url for place in places or (0, 1)]
        return Client(urls, token, **{"patience": 0} | options)


def names_in_redis(nodes):
    names = []
    for node in nodes:
        with node.client() as redis:
            for key in redis.scan_iter():
                if b"{index}" not in key:
                    names.append(key)
                elif redis.type(key) == b"zset":
                    names += redis.zrange(key, 0, -1)
                elif key.endswith(b":promises"):
                    names += redis.hkeys(key)
    return [name.decode() for name in names]


def names_in_sqlite(folder):
    (path,) = (p for p in folder.iterdir() if p.is_file() and p.read_bytes()[:6] == b"SQLite")
    query = " UNION ALL ".join(
        f"SELECT id FROM {table} WHERE id != ''"
        for table in ("sessions", "records", "chunks", "promises")
    )
    with closing(sqlite3.connect(path)) as db:
        return [id for (id,) in db.execute(query)]


@pytest.fixture(scope="module", params=["cluster", "sqlite"])
def _deployment(request, tmp_path_factory):
    with ExitStack() as stack:
        if request.param == "sqlite":
            store = {"data": (folder := tmp_path_factory.mktemp("data"))}
            names = partial(names_in_sqlite, folder)
        else:
            cluster = stack.enter_context(Cluster())
            store, names = {"redis": cluster.url}, partial(names_in_redis, cluster.nodes)
        replicas = [
            Service(env=ENV, launcher=[sys.executable, "-c", MORTAL], preload=True, **store)
        ]
        replicas.append(Service(env=ENV, **store))
        for replica in replicas:
            stack.push(replica).start(wait=False)
        for replica in replicas:
            replica.wait_until_ready()
        yield Deployment(replicas, names)


@pytest.fixture
def deployment(_deployment):
    if _deployment.replicas[0].status_of("/healthz") is None:
        _deployment.replicas[0].restart()
    yield _deployment
    for token in (OURS, THEIRS):
        with _deployment.client(1, token=token) as client:
            for each in client.sessions():
                client.session(each["id"]).delete()


@pytest.fixture
def client(deployment):
    with deployment.client() as client:
        yield client


def trained(client, shards=4, seeds=(1, 2), **settings):
    session = client.create(params := copy_of(START), shards=shards, **settings)
    for seed in seeds:
        session.update(params, random_tensors(SHAPES, "float32", seed))
    return session


def copy_of(tensors):
    return {name: array.copy() for name, array in tensors.items()}


def test_deleting_leaves_nothing_even_of_an_unfinished_step(deployment, client):
    session = trained(client)
    before, size = len(deployment.names()), session.settings["slices"][0]["stop"]
    path = f"{deployment.replicas[0].url}/v1/sessions/{session.id}/parts/u/0"
    httpx.put(
        f"{path}?step=2&shard=0&part_size=65536",
        content=bytes(4 * size),
        headers={"content-type": RAW, "authorization": f"Bearer {OURS}"},
        trust_env=False,
    ).raise_for_status()
    wait_until(lambda: len(deployment.names()) > before, "the part is stored")
    with deployment.client(0) as other:
        other.session(session.id).delete()
    wait_until(lambda: deployment.names() == [], "nothing is left", 5)


def test_expiring_leaves_nothing(deployment, client):
    trained(client).patch(ttl_seconds=0.1)
    wait_until(lambda: not deployment.names(), "the session and its slices are gone")


def test_on_one_redis_too(redis, service):
    with Client(service.url) as client:
        deleted, expired = trained(client), trained(client)
        deleted.delete()
        assert deleted.id not in str(names_in_redis([redis]))
        assert expired.id in str(names_in_redis([redis]))
        expired.patch(ttl_seconds=0.1)
    wait_until(lambda: expired.id not in str(names_in_redis([redis])), "its slices are gone")


def test_an_import_that_fails_at_its_last_slice_leaves_nothing(deployment, client):
    session = trained(client)
    arrays, metadata = open_file(session.checkpoint())
    arrays["state/exp_avg/bias"][-1] = np.nan
    damaged, before = safetensors.numpy.save(arrays, metadata), bits(session.params())
    with pytest.raises(Invalid, match="exp_avg/bias"):
        session.restore(damaged)
    assert bits(session.params()) == before
    session.step(START)
    session.delete()
    with pytest.raises(Invalid, match="exp_avg/bias"):
        client.restore(damaged)
    with pytest.raises(Invalid, match="bias"):
        client.create(START, shards=4, bounds={"bias": [0, 1]})
    wait_until(lambda: deployment.names() == [], "nothing is left", 5)


def test_slices_are_not_sessions(deployment, client):
    session = trained(client, 7)
    assert [each["id"] for each in client.sessions()] == [session.id]
    fork = session.fork(shards=5)
    with pytest.raises(TooLarge, match="max_sessions"):
        session.fork("refused")
    assert not [name for name in deployment.names() if "refused" in name]
    fork.delete()

    own = next(name for name in deployment.names() if f"us/{session.id}/" in name)
    own = own[own.index("us/") :].partition("}")[0]
    paths = {THEIRS: [session.id, f"{session.id}/shards/0"], OURS: []}
    for token, ids in paths.items():
        headers = {"authorization": f"Bearer {token}"}
        with httpx.Client(headers=headers, trust_env=False, verify=False) as http:
            for id in (*ids, own, quote(own, safe="")):
                for method in ("GET", "DELETE"):
                    reply = http.request(method, f"{deployment.replicas[1].url}/v1/sessions/{id}")
                    assert reply.status_code in (404, 405, 422)
    with deployment.client(token=THEIRS) as theirs:
        assert theirs.sessions() == []
        trained(theirs, id=session.id).delete()
    session.step(START)


def test_racing_creators_make_one_session(deployment, client):
    def create(place):
        with deployment.client(place % 2, patience=30) as own:
            return own.create(copy_of(START), id="raced", shards=5).joined

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(create, range(6))) == [False] + [True] * 5
    assert len({name.split("/")[-3] for name in deployment.names() if "/raced/" in name}) == 1
    assert bits(client.session("raced").params()) == bits(START)


def test_an_id_is_used_again_while_replicas_hold_its_old_slices(deployment, client):
    plain = trained(client, 1, seeds=(3, 4))
    id, expected = new_id(), bits(plain.params())
    plain.delete()
    trained(client, id=id)
    for shards in (4, 3, 1, 4):
        with deployment.client(0) as first:
            first.session(id).delete()
        assert bits(trained(client, shards, seeds=(3, 4), id=id).params()) == expected
    client.session(id).delete()
    wait_until(lambda: deployment.names() == [], "nothing is left", 5)


def test_a_creator_that_dies_half_way_leaves_nothing_for_good(deployment):
    with deployment.client(0, first_patience=0) as client, pytest.raises(Unavailable):
        client.create(START, id="fatal", shards=4)
    wait_until(lambda: not deployment.names(), "the other replica has swept the slices away")
    with deployment.client(1) as client:
        assert trained(client, id="fatal").next_step == 2
