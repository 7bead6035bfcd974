"""A session that expires or is deleted leaves nothing in Redis."""

import time

import pytest

from tests.service.calls import RAW, Parts, ok, refused
from tests.support.redis_servers import wait_until

ONE = {"w": [1]}


def traces(redis, session):
    with redis.client() as client:
        indexes = [f"gradwire:{{index}}:{name}" for name in ("sessions", "due")]
        entries = [entry for index in indexes for entry in client.zrange(index, 0, -1)]
        return [name for name in client.keys() + entries if session.id.encode() in name]


@pytest.fixture
def large(create):
    """With its parameters and a gradient in keys of their own."""
    session = create(shapes={"w": [200_000]}, dtype="float32")
    ok(session.send_params(session.random(0), RAW))
    session.step(session.random(1), RAW)
    return session


def test_deleting_leaves_no_key_even_of_an_unfinished_step(redis, large):
    before = len(traces(redis, large))
    ok(Parts(large, large.random(2), 1 << 16, step=1).put(0))
    wait_until(lambda: len(traces(redis, large)) > before, "the part is stored")
    ok(large.request("DELETE"), 204)
    assert traces(redis, large) == []


@pytest.mark.slow
def test_expiring_leaves_no_key_though_nobody_asks_for_the_session(http, redis, large):
    assert len(traces(redis, large)) > 2
    large.patch(ttl_seconds=0.2)
    wait_until(lambda: not traces(redis, large), "the session's keys are gone")
    refused(large.send(large.random(2), RAW, step=1), 404, "expired")
    listed = ok(http.get("/v1/sessions", params={"after": large.id[:-1], "limit": 1})).json()
    assert large.id not in [entry["id"] for entry in listed["sessions"]]


@pytest.mark.slow
def test_reading_does_not_keep_a_session_and_its_id_is_free_afterwards(create):
    session = create(ONE, ttl_seconds=0.3)
    wait_until(lambda: session.request("GET", "/params").status_code == 404, "it expires")
    assert create({"v": [1, 2]}, id=session.id).step({"v": [1, 1]}, step=0)["applied"]


def test_each_change_puts_expiry_off_and_null_ends_it(redis, create):
    def expiry():
        with redis.client() as client:
            return float(client.hget(f"gradwire:{{:{session.id}}}", "expires") or 0)

    session = create(ONE, ttl_seconds=1000)
    for change in (lambda: session.step(ONE), lambda: session.metric(1), session.patch):
        before = expiry()
        time.sleep(0.005)
        change()
        assert expiry() > before > 0
    session.patch(ttl_seconds=None)
    assert expiry() == 0
