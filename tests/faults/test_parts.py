"""A step in parts is atomic and counts once, wherever its parts go and whoever dies."""

import socket

import numpy as np
import pytest

from gradwire import Client
from tests.faults.runs import SIZE, Run
from tests.support.nginx import Nginx
from tests.support.proxy import Proxy, relay
from tests.support.redis_servers import wait_until

pytestmark = pytest.mark.slow

PART_SIZE, PARTS = 5120, 4
RAW = {"Content-Type": "application/octet-stream"}
CLIP = {"clip": {"norm": 1}}


class Upload:
    """The next step of a run, a request at a time."""

    def __init__(self, http, run, name="u"):
        self._http, self._run, self._name = http, run, name
        self._gradient = run.gradient()
        self._query = {"step": run.steps, "part_size": PART_SIZE}

    def path(self, index):
        return f"/v1/sessions/{self._run.id}/parts/{self._name}/{index}"

    def put(self, replica, index):
        body = self._gradient[index * PART_SIZE :][:PART_SIZE].tobytes()
        url = replica.url + self.path(index)
        return self._http.put(url, params=self._query, content=body, headers=RAW).raise_for_status()

    def commit(self, replica, **query):
        url = f"{replica.url}/v1/sessions/{self._run.id}/step"
        return self._http.post(url, params={**self._query, "upload": self._name, **query})

    def take(self, deltas):
        self._run.params += np.frombuffer(deltas, np.float32)
        self._run.steps += 1


@pytest.fixture
def caller(replicas):
    with Client(replicas[1].url) as caller:
        yield caller


def test_previews_from_two_replicas_are_the_deltas(http, client, replicas, caller):
    run = Run(caller)
    for step in range(4):
        upload = Upload(http, run)
        parts = {index: upload.put(replicas[index % 2], index) for index in (3, 0, 2, 1)}
        assert run.session.info()["step"] == step
        commit = upload.commit(replicas[step % 2], previewed=True)
        assert (commit.headers["gradwire-body"], commit.content) == ("previews", b"")
        assert {part.headers["gradwire-basis"] for part in parts.values()} == {
            commit.headers["gradwire-basis"]
        }
        upload.take(previews := b"".join(parts[index].content for index in range(PARTS)))
        assert upload.commit(replicas[1 - step % 2]).content == previews
    assert run.is_calm(client)


def test_previews_from_before_another_replicas_change_are_disowned(http, client, replicas, caller):
    run, faster = Run(caller), {"optimizer": {"name": "adamw", "lr": 0.5, "weight_decay": 0.1}}
    upload = Upload(http, run)
    bases = {upload.put(replicas[0], index).headers["gradwire-basis"] for index in range(PARTS)}
    run.session.patch(**faster)
    assert upload.commit(replicas[0], previewed=True).headers.get("gradwire-basis") not in bases
    upload.take(upload.commit(replicas[0]).content)
    assert run.is_calm(client, **faster)


def test_a_commit_without_all_its_parts_changes_nothing(http, client, replicas, caller):
    run = Run(caller).step()
    upload = Upload(http, run)
    for index in (0, 1, 3):
        upload.put(replicas[index % 2], index)
    assert upload.commit(replicas[1]).json()["type"] == "urn:gradwire:parts-missing"
    assert run.step().is_calm(client)


def test_a_commit_whose_parts_left_the_store_asks_for_them_again(
    http, client, store, replicas, caller
):
    run = Run(caller).step()
    upload = Upload(http, run)
    for index in range(PARTS):
        upload.put(replicas[0], index)
    with store.client() as redis:
        pattern = f"{run.key}:chunk:u-*"
        wait_until(lambda: len(redis.keys(pattern)) == PARTS, "the parts are stored")
        redis.delete(redis.keys(pattern)[0])
    assert upload.commit(replicas[0]).json()["type"] == "urn:gradwire:parts-missing"
    assert run.step().is_calm(client)


def test_a_caller_that_dies_in_a_part_leaves_only_what_expires(
    http, client, store, replicas, caller
):
    run = Run(caller).step()
    with store.client() as redis:
        committed = set(redis.keys(f"{run.key}:chunk:*"))
        upload = Upload(http, run)
        upload.put(replicas[0], 0)
        with socket.create_connection(("127.0.0.1", replicas[0].port)) as dying:
            head = (
                f"PUT {upload.path(1)}?step=1&part_size={PART_SIZE} HTTP/1.1\r\nHost: localhost\r\n"
                f"Content-Type: {RAW['Content-Type']}\r\nContent-Length: {4 * PART_SIZE}\r\n\r\n"
            )
            dying.sendall(head.encode() + bytes(PART_SIZE))
        wait_until(lambda: set(redis.keys(f"{run.key}:chunk:*")) - committed, "a part is stored")
        assert all(redis.ttl(key) > 0 for key in set(redis.keys(f"{run.key}:chunk:*")) - committed)
    with Client(replicas[0].url, parts=True) as successor:
        run.move_to(successor)
        assert run.step(2).is_calm(client)


def test_parts_and_commits_outlive_the_replica_that_took_them(
    http, client, store, replicas, caller
):
    doomed, survivor = replicas
    runs = [Run(caller, **CLIP).step() for _ in range(3)]
    begun, _, committed = uploads = [Upload(http, run) for run in runs]
    for upload, count in zip(uploads, (2, PARTS, PARTS), strict=True):
        for index in range(count):
            upload.put(doomed, index)
    deltas = committed.commit(doomed).content
    with store.client() as redis:
        for run, count in zip(runs, (2, PARTS), strict=False):
            pattern = f"{run.key}:chunk:u-*"
            wait_until(lambda p=pattern, n=count: len(redis.keys(p)) == n, "the parts are stored")
    doomed.kill()
    for index in (2, 3):
        begun.put(survivor, index)
    for upload in uploads:
        assert upload.commit(survivor).content == deltas
        upload.take(deltas)
    assert all(run.is_calm(client, **CLIP) for run in runs)


@pytest.mark.parametrize(
    ("settings", "moment"),
    [(CLIP, "/1?"), ({"wire": "int8"}, "/step")],
    ids=["between parts", "before the commit"],
)
def test_the_client_rides_out_a_replicas_death_behind_nginx(client, replicas, settings, moment):
    def kill_the_sessions_replica(exchange):
        max(replicas, key=lambda replica: replica.log.count(run.id)).kill()
        relay(exchange)

    with (
        Nginx(replica.port for replica in replicas) as nginx,
        Proxy(nginx.port) as proxy,
        Client(proxy.url, parts=True) as caller,
    ):
        run = Run(caller, 10 * SIZE, **settings).step(2)
        proxy.once(kill_the_sessions_replica, moment)
        assert run.step(3).is_calm(client, **settings)
        assert "Connection refused" in nginx.log
