"""One name's requests and waiting workers leave memory for the others."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

from gradwire import Client
from tests.operations.tools import RAW, begun, head, read_reply
from tests.quotas.tools import MB, refused, secret_of
from tests.support.redis_servers import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("store", ["redis"], indirect=True)]


def step(name, id, size, **query):
    url, body = f"/v1/sessions/{id}/step", bytes(4 * size)
    return name.http.post(url, params=query, content=body, headers=RAW)


def hold(stack, name, id, size):
    """Begin a step, which takes 8 bytes for each value until it is finished."""
    before = name.usage()["in_flight_bytes"]
    start = head("POST", f"/v1/sessions/{id}/step", 4 * size, RAW | name.headers)
    line = stack.enter_context(begun(name.service, start))

    def keep_sending():
        """A body that stalls would give its memory up."""
        while not stop.wait(0.2):
            line.sendall(bytes(1))

    stop = threading.Event()
    (sender := threading.Thread(target=keep_sending)).start()
    stack.callback(sender.join)
    stack.callback(stop.set)
    wait_until(lambda: name.usage()["in_flight_bytes"] >= before + 8 * size, "it is counted")


def test_a_request_waits_at_its_quota_and_is_refused_if_it_can_never_fit(as_name):
    name, other = as_name("narrow"), as_name("free")
    for each in (name, other):
        each.create("medium", 1_500_000), each.create("large", 3_000_000), each.create("small")
    refused(step(name, "large", 3_000_000), "max_in_flight_bytes")
    with ExitStack() as stack:
        hold(stack, name, "medium", 1_500_000)
        reply = step(name, "medium", 1_500_000)
        assert refused(reply, "max_in_flight_bytes", 429)["quota"] == 20 * MB
        assert reply.headers["Retry-After"]
        assert step(name, "small", 2).status_code == 200
        assert step(other, "large", 3_000_000).status_code == 200
    wait_until(lambda: not name.usage()["in_flight_bytes"], "it has given its memory back")
    assert step(name, "medium", 1_500_000).status_code == 200


def test_a_requests_reservations_add_up_and_an_admins_are_its_own(as_name):
    name, root = as_name("narrow"), as_name("root")
    name.client.create(ones := np.ones(1_500_000, np.float32), id="a", optimizer="adam").step(ones)
    refused(name.http.get("/v1/sessions/a/checkpoint"), "max_in_flight_bytes")
    assert root.http.get("/owners/narrow/v1/sessions/a/checkpoint").status_code == 200


def test_by_default_a_name_leaves_a_quarter_unless_one_request_needs_it(as_name):
    name, other = as_name("free"), as_name("root")
    name.create("medium", 2_500_000), other.create("medium", 2_500_000)
    with ExitStack() as stack:
        hold(stack, name, "medium", 2_500_000)
        hold(stack, name, "medium", 2_500_000)
        refusal = refused(step(name, "medium", 2_500_000), "max_in_flight_bytes", 429)
        assert refusal["quota"] == 48 * MB
        assert step(other, "medium", 2_500_000).status_code == 200
    wait_until(lambda: not name.usage()["in_flight_bytes"], "it has given its memory back")
    ones = np.ones(7_000_000, np.float32)
    for shards in (1, 4):
        session = name.client.create(ones, optimizer="sgd", shards=shards)
        assert session.step(ones).all()
        session.delete()


def test_a_round_closes_though_the_quota_has_room_for_one_gradient(as_name):
    name, ones = as_name("narrow"), np.ones(1_500_000, np.float32)
    team = {"mode": "sync", "count": 3}
    name.client.create({"w": ones}, id="run", workers=team, optimizer={"name": "sgd", "lr": 1})

    def work(worker):
        with Client(name.service.url, token=secret_of("narrow")) as client:
            return client.session("run", worker=worker).step({"w": worker * ones})["w"]

    with ThreadPoolExecutor(3) as pool:
        assert all((deltas == -1).all() for deltas in pool.map(work, range(3)))


def test_waiting_workers_do_not_keep_another_name_out_of_the_cache(as_name):
    name, other, size = as_name("free"), as_name("root"), 500_000
    # Each gradient that may wait counts, so this takes over 180 MB of the cache's 200.
    team = {"mode": "sync", "count": 90}
    name.client.create(np.zeros(size, np.float32), id="run", optimizer="sgd", workers=team)
    other.create("run", 3_000_000)
    start = head("POST", "/v1/sessions/run/step?step=0&worker=a", 4 * size, RAW | name.headers)
    with begun(name.service, start + bytes(4 * size)) as line:
        shown = partial(name.http.get, "/v1/sessions/run")
        wait_until(lambda: shown().json()["round_began_at"], "it waits")
        # The waiting worker looks again each second, and the session is in use while it does.
        wait_until(lambda: step(other, "run", 3_000_000).status_code == 200, "the other gets in")
        change = {"workers": {"count": 2}, "optimizer": {"lr": 1}}
        patch = partial(name.http.patch, "/v1/sessions/run", json=change)
        wait_until(lambda: patch().is_success, "the other's step has left the cache free")
        deltas = name.client.session("run", worker="b").step(np.ones(size, np.float32))
        assert (deltas == -0.5).all()  # The first gradient was kept.
        assert read_reply(line).status_code in (200, 429)


def test_a_names_checkpoints_take_turns_in_the_temporary_folder(as_name):
    stored, free = as_name("stored"), as_name("free")
    file = stored.client.create(np.ones(600), id="a", shards=2).checkpoint()

    def upload(name):
        """With no length, it goes through the disk."""
        return name.http.put("/v1/sessions/b/checkpoint", content=iter([file]), headers=RAW)

    headers = RAW | stored.headers | {"Expect": "100-continue"}
    with begun(stored.service, head("PUT", "/v1/sessions/c/checkpoint", 30 * MB, headers)) as line:
        assert line.recv(100).startswith(b"HTTP/1.1 100")
        for reply in (upload(stored), stored.http.get("/v1/sessions/a/checkpoint")):
            assert (reply.status_code, reply.json()["limit"]) == (429, "max_stored_bytes")
        assert upload(free).status_code == 201
    wait_until(lambda: upload(stored).status_code == 201, "the first upload has ended")
