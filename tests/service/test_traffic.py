"""A session's bytes in and out."""

import httpx
import numpy as np
import pytest

from gradwire import Client
from tests.service.calls import RAW, Session, ok
from tests.support.redis_servers import wait_until
from tests.support.service import Service

GRADS = {"w": np.ones(100)}


def traffic(session):
    shown = session.show()
    return shown["bytes_in"], shown["bytes_out"]


def test_it_is_the_bodies_of_steps_and_parameters(create, encoding):
    session = create(GRADS)
    replies = [session.send(GRADS, encoding), session.send_params(GRADS, encoding)]
    replies.append(session.request("GET", "/params"))
    session.request("HEAD", "/params")
    assert session.send({"w": np.ones(99)}, encoding).is_error
    session.checkpoint(), session.history(), session.metric(1)
    sizes = [(len(ok(each).request.content), len(each.content)) for each in replies]
    assert traffic(session) == tuple(np.sum(sizes, axis=0))


def test_privacy_hides_it_since_a_length_tells_of_a_gradient(create):
    session = create(GRADS, clip={"each": 1}, privacy={"noise_multiplier": 1, "delta": 1e-5})
    session.step(GRADS)
    assert traffic(session) == (None, None)


@pytest.mark.parametrize(("wire", "width"), [(None, 4), ("bfloat16", 2)])
def test_a_step_in_parts_counts_its_parts(service, wire, width):
    with Client(service.url, parts=True) as client:
        session = client.create(params := np.zeros(1 << 19, np.float32), wire=wire)
        before = session.info()
        session.update(params, np.ones_like(params))
        after = session.info()
        session.delete()
    assert [after[k] - before[k] for k in ("bytes_in", "bytes_out")] == [width * params.size] * 2


def test_replicas_add_up_and_a_copy_starts_from_zero(create, replica, http):
    session = create(GRADS)
    for each in (session, session.on(replica), session):
        each.step(GRADS, RAW)
    wait_until(lambda: traffic(session) == traffic(session.on(replica)) == (2400, 2400), "both")
    fork = session.fork()
    assert traffic(fork) == (0, 0)
    fork.step(GRADS, RAW)
    fork.request("DELETE")
    assert traffic(create(GRADS, id=fork.id)) == (0, 0)


@pytest.mark.slow
def test_it_outlasts_a_restart():
    with Service() as service, httpx.Client(base_url=service.url, trust_env=False) as http:
        (session := Session.create(http, GRADS)).step(GRADS, RAW)
        service.terminate()
        service.start()
        assert traffic(session) == (800, 800)
