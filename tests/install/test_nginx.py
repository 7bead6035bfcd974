"""deploy/nginx.conf in front of two real replicas."""

import httpx
import numpy as np
import psutil
import pytest

from gradwire import Client
from gradwire.protocol.errors import GradwireError, Unavailable
from tests.install.tools import ADAM_DELTAS, create_session, take_step
from tests.support.nginx import Nginx
from tests.support.ports import free_port
from tests.support.service import Service

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def replicas(redis):
    with Service(redis=redis.url) as first, Service(redis=redis.url) as second:
        yield first, second


@pytest.fixture
def nginx(replicas):
    with Nginx(replica.port for replica in replicas) as nginx:
        yield nginx


def upstream_ports(nginx, replicas):
    """The replica's port, for each connection that nginx holds open to one."""
    return [
        connection.raddr.port
        for worker in psutil.Process(nginx.pid).children()
        for connection in worker.net_connections("tcp")
        if connection.raddr and connection.raddr.port in {replica.port for replica in replicas}
    ]


def test_a_sessions_steps_share_one_connection_to_one_replica(nginx, replicas):
    create_session(replicas[0].url, "nginx-sticky")
    with httpx.Client(base_url=nginx.url, trust_env=False, timeout=120) as http:
        for step in range(8):
            body = {"step": step, "grads": {"w": [0.5, -0.5]}}
            assert http.post("/v1/sessions/nginx-sticky/step", json=body).status_code == 200
    assert len(upstream_ports(nginx, replicas)) == 1


def test_sessions_spread_over_the_replicas(nginx, replicas):
    with httpx.Client(base_url=nginx.url, trust_env=False, timeout=120) as http:
        for number in range(40):
            assert http.get(f"/v1/sessions/nginx-absent-{number}").status_code == 404
    assert set(upstream_ports(nginx, replicas)) == {replica.port for replica in replicas}


def test_the_dashboards_origin_passes_and_another_port_does_not(nginx):
    assert create_session(nginx.url, "nginx-own", Origin=nginx.url).status_code == 201
    assert create_session(nginx.url, "nginx-other", Origin="http://127.0.0.1").status_code == 403


def test_bodies_past_the_default_limit_pass_both_ways(nginx):
    params = {"w": np.zeros(5_000_000, np.float32)}
    grads = {"w": np.arange(5_000_000, dtype=np.float32)}
    with Client(nginx.url) as client:
        client.create(params, optimizer={"name": "sgd", "lr": 0.5}).update(params, grads)
    np.testing.assert_array_equal(params["w"], -0.5 * grads["w"])
    assert "temporary file" not in nginx.log


def test_a_step_goes_to_the_other_replica_when_its_own_is_down(replicas):
    with Nginx([free_port(), replicas[0].port]) as nginx:
        for number in range(40):
            assert create_session(replicas[0].url, f"nginx-spare-{number}").status_code == 201
            assert take_step(nginx.url, f"nginx-spare-{number}", 0)["deltas"] == ADAM_DELTAS
            if "Connection refused" in nginx.log:
                return
    pytest.fail("No session was routed to the replica that is down.")


def test_without_any_replica_the_answer_is_a_problem_that_clients_resend_on():
    with Nginx([free_port(), free_port()]) as nginx:
        reply = create_session(nginx.url, "nginx-nobody")
    assert (reply.status_code, reply.headers["Content-Type"]) == (503, "application/problem+json")
    assert type(GradwireError.from_problem(reply.json())) is Unavailable
