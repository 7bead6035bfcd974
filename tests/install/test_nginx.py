"""deploy/nginx.conf in front of two real replicas."""

import json
import resource
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import httpx
import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

from gradwire import Client
from gradwire.protocol.errors import GradwireError, Unavailable
from gradwire.session import new_id
from tests.client.models import MIXED, bits, draw, start
from tests.dashboard.conftest import browser  # noqa: F401 (a fixture)
from tests.install.tools import ADAM_DELTAS, create_session, post, take_step
from tests.operations.tools import STEP, begun, head, read_reply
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


def test_a_session_has_one_replica_under_an_owners_prefix_too(nginx, replicas):
    with httpx.Client(base_url=nginx.url, trust_env=False, timeout=120) as http:
        for prefix in ["", "/owners/-"] * 20:
            assert http.get(f"{prefix}/v1/sessions/nginx-absent").status_code == 404
    assert len(set(upstream_ports(nginx, replicas))) == 1


def test_sessions_spread_over_the_replicas(nginx, replicas):
    with httpx.Client(base_url=nginx.url, trust_env=False, timeout=120) as http:
        for number in range(40):
            assert http.get(f"/v1/sessions/nginx-absent-{number}").status_code == 404
    assert set(upstream_ports(nginx, replicas)) == {replica.port for replica in replicas}


@pytest.mark.parametrize(("query", "reached"), [("shard={}", 2), ("shard=1&step={}", 1)])
def test_slices_spread_over_the_replicas_and_each_stays_on_one(nginx, replicas, query, reached):
    with httpx.Client(base_url=nginx.url, trust_env=False, timeout=120) as http:
        for number in range(40):
            http.get(f"/v1/sessions/nginx-absent?{query.format(number)}")
    assert len(set(upstream_ports(nginx, replicas))) == reached


@pytest.mark.parametrize("parts", [None, True, False])
def test_a_team_with_shards_gets_the_bits_of_one_without(nginx, parts):
    def work(id, shards, worker):
        team = {"workers": {"mode": "sync", "count": 2}, "wire": "int8"}
        with Client(nginx.url, parts=parts) as client:
            session, params = start(client, MIXED, id=id, worker=worker, shards=shards, **team)
            for step in range(3):
                session.update(params, draw(MIXED, 2 * step + worker))
            return bits(params), bits(session.params())

    with ThreadPoolExecutor(2) as pool:
        endings = [list(pool.map(partial(work, new_id(), shards), range(2))) for shards in (4, 1)]
    assert endings[0] == endings[1]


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
    assert reply.headers["Retry-After"] == "1"


def test_700_workers_can_wait_under_a_limit_of_1024_files(replicas):
    count, (_, hard) = 700, resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    settings = {"params": {"w": [1, 2]}, "workers": {"mode": "sync", "count": count}}
    post(f"{replicas[0].url}/v1/sessions", {"id": "nginx-crowd", **settings}).raise_for_status()

    nginx = Nginx(replica.port for replica in replicas)
    # All connections may go to one of nginx's processes, as they must on a host with one core.
    config = nginx.folder / "nginx.conf"
    config.write_text(config.read_text().replace("worker_processes auto", "worker_processes 1"))
    nginx.command = ["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh", *nginx.command]
    with nginx, ExitStack() as stack:
        bodies = [json.dumps({**STEP, "worker": f"w{n}"}).encode() for n in range(count)]
        steps = [head("POST", "/v1/sessions/nginx-crowd/step", len(body)) + body for body in bodies]
        lines = [stack.enter_context(begun(nginx, step)) for step in steps]
        assert "Too many open files" not in nginx.log
        assert Counter(read_reply(line).status_code for line in lines) == {200: count}


def test_a_health_check_in_http_1_0_needs_no_host(nginx):
    with begun(nginx, b"GET /readyz HTTP/1.0\r\n\r\n") as line:
        assert read_reply(line).status_code == 200


def test_under_a_path_swagger_calls_the_service(replicas, browser):  # noqa: F811
    with Nginx([replicas[0].port], "/team/optim") as nginx, browser.new_context() as context:
        (page := context.new_page()).goto(f"{nginx.url}/team/optim/docs")
        route = page.locator("#operations-Service-check_health")
        route.locator(".opblock-summary-control").click()
        route.get_by_role("button", name="Try it out").click()
        with page.expect_response("**/healthz") as sent:
            route.get_by_role("button", name="Execute").click()
        assert (sent.value.url, sent.value.status) == (f"{nginx.url}/team/optim/healthz", 200)
        expect(route.locator(".live-responses-table")).to_contain_text('"ok"')
