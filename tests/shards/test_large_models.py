"""A model that is too large for any node of a Cluster, and for any replica."""

from functools import partial

import httpx
import numpy as np
import pytest

from gradwire import Client, Rows, StoreFull, TooLarge
from tests.service.calls import Session, bits, ok, random_tensors, refused
from tests.shards.large import deployment, gauge, slices_on
from tests.shards.sides import contents
from tests.support.redis_servers import wait_until

pytestmark = pytest.mark.slow

SHAPES = {"table": (30_011, 64), "bias": (1001,), "matrix": (1000, 577)}
MODEL_BYTES = 4 * sum(map(np.prod, SHAPES.values()))
SETTINGS = {"optimizer": {"name": "adam", "amsgrad": True}, "clip": {"norm": 1}}
STATE_BYTES, FILE_BYTES = 5 * MODEL_BYTES, 4 * MODEL_BYTES
NODE_BYTES, CACHE_BYTES, IN_FLIGHT_BYTES = 36_000_000, 34_000_000, 34_000_000
assert max(NODE_BYTES, CACHE_BYTES, IN_FLIGHT_BYTES) < FILE_BYTES


@pytest.fixture(scope="module")
def small():
    with deployment(NODE_BYTES, CACHE_BYTES, IN_FLIGHT_BYTES) as (cluster, replicas):
        yield cluster, replicas


@pytest.fixture
def several(small):
    with Client([each.url for each in small[1]], patience=30) as client:
        yield client
        for each in client.sessions():
            client.session(each["id"]).delete()


def gradient(step):
    grads = random_tensors(SHAPES, "float32", step + 1)
    if step % 4 == 3:
        rows = np.random.default_rng(step).integers(len(grads["table"]), size=2000)
        grads["table"] = Rows(rows, grads["table"][:2000])
    return grads


def train(sessions, steps):
    params = [session.params() for session in sessions]
    for session, own in zip(sessions, params, strict=True):
        session.load(own)
    for step in steps:
        grads = gradient(step)
        ours, theirs = (each.update(own, grads) for each, own in zip(sessions, params, strict=True))
        assert ours == theirs
        assert bits(params[0]) == bits(params[1])


def test_it_is_refused_without_enough_shards(small):
    with Client(small[1][0].url, patience=0) as client:
        with pytest.raises(TooLarge, match=r"max_cache_bytes.*shards"):
            client.create(shapes=SHAPES, dtype="float32", **SETTINGS)
        with pytest.raises(StoreFull):  # Each of these fits a replica, but not a node.
            client.create(shapes=SHAPES, dtype="float32", shards=2, **SETTINGS)
        assert client.sessions() == []


def test_it_trains_and_moves_to_other_shards(small, several, client, tmp_path):
    (cluster, replicas), start = small, random_tensors(SHAPES, "float32", 0)
    session, plain = several.create(start, shards=8, **SETTINGS), client.create(start, **SETTINGS)
    assert [len(slices_on(node, session)) for node in cluster.nodes] == [2] * 4
    train([session, plain], range(3))

    def held():
        return [gauge(replica, "cache_bytes") for replica in replicas]

    wait_until(lambda: min(held()) > 0.45 * STATE_BYTES, "the gauges are measured")
    assert max(held()) < 0.6 * STATE_BYTES, "each replica holds only its own slices"

    snapshots = [set() for _ in range(8)]
    for first in range(3, 12, 3):
        train([session, plain], range(first, first + 3))
        for node in cluster.nodes:
            for shard, number in slices_on(node, session).items():
                snapshots[shard].add(number)
    assert min(map(len, snapshots)) >= 2 and min(map(max, snapshots)) > 4

    with Client(replicas[0].url, parts=False, patience=30) as one:
        train([one.session(session.id), plain], range(14, 16))

    session.save(path := tmp_path / "run.safetensors")
    assert path.stat().st_size > IN_FLIGHT_BYTES
    assert contents(path.read_bytes()) == contents(plain.checkpoint())
    session.delete()
    with path.open("rb") as file:  # In chunks, as from a pipe.
        url, chunks = f"{replicas[1].url}/v1/sessions/moved", iter(partial(file.read, 1 << 20), b"")
        ok(
            httpx.put(f"{url}/checkpoint?shards=12", content=chunks, timeout=120, trust_env=False),
            201,
        )
    session = several.session("moved")
    assert [len(slices_on(node, session)) for node in cluster.nodes] == [3] * 4
    train([session, plain], range(18, 20))
    plain.delete()


def test_a_replica_says_when_it_cannot_keep_all_its_slices_of_a_step(small, several):
    """Each upload takes twice its slice. A commit whose first slices gave way must not go on."""
    size = IN_FLIGHT_BYTES // 4 * 2 // 3
    created = several.create(shapes={"w": size}, dtype="float32", shards=16, optimizer="sgd")
    query = {"step": 0, "part_size": 1 << 20}
    with httpx.Client(base_url=small[1][0].url, trust_env=False, timeout=120) as http:
        session = Session(http, created.settings)
        for shard, span in enumerate(created.settings["slices"]):
            body, own = bytes(4 * (span["stop"] - span["start"])), query | {"shard": shard}
            assert session.request("PUT", "/parts/u/0", params=own, content=body).is_success
        reply = session.request(
            "POST", "/step", params=query | {"upload": "u", "replicas": "," * 15}
        )
        refused(reply, 429, "max_in_flight_bytes", "add replicas")
    assert created.info()["step"] == 0
