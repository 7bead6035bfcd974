"""`gradwire serve` says where it listens and stores, or in one line why it cannot."""

import signal
import socket
import ssl
from contextlib import suppress

import httpx
import numpy as np
import psutil
import pytest

from gradwire import Client
from gradwire.protocol.errors import Unreachable
from tests.operations.tools import STEP, connect, create, problem, refusal_to_start
from tests.support.ports import free_port
from tests.support.redis_servers import RedisServer, make_certificate, wait_until
from tests.support.service import Service

pytestmark = pytest.mark.slow


def test_it_listens_on_loopback_alone_and_says_so(service, redis):
    first = service.log.splitlines()[0]
    assert service.url in first
    assert f"127.0.0.1:{redis.port}" in first
    assert first.endswith("it lets in any program on this machine, without a token")
    sockets = psutil.Process(service.pid).net_connections()
    assert [s.laddr for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", service.port)]


def test_a_busy_port():
    service = Service()
    with socket.create_server(("127.0.0.1", service.port)):
        line = refusal_to_start(service)
    assert all(words in line for words in (str(service.port), "in use", "--port"))


def test_an_unreachable_redis_is_named_without_its_password():
    port = free_port()
    line = refusal_to_start(Service(redis=f"redis://:hush@127.0.0.1:{port}"))
    assert f"127.0.0.1:{port}" in line
    assert "hush" not in line


def test_a_redis_that_may_evict():
    with RedisServer("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru") as redis:
        line = refusal_to_start(Service(redis=redis.url))
    assert all(words in line for words in ("allkeys-lru", "maxmemory-policy", "noeviction"))


@pytest.mark.parametrize(
    ("flags", "env", "fix"),
    [
        (["--host", "0.0.0.0"], {}, "--allow-anonymous"),
        ([], {"GRADWIRE_TOKENS": "nameless"}, "name:secret"),
        (["--tls-cert", __file__], {}, "TLS certificate"),
        (["--cors-origins", "*"], {}, "GRADWIRE_TOKENS"),
        (["--data", __file__], {}, __file__),
        (["--cors-origins", "null"], {}, "GRADWIRE_TOKENS"),
        ([], {"GRADWIRE_TOKENS": "ada:x"}, "easy to guess"),
    ],
    ids=["open to all", "tokens", "certificate", "any page", "data folder", "null", "secret"],
)
def test_a_setting_that_cannot_be_used(flags, env, fix):
    assert fix in refusal_to_start(Service(*flags, env=env))


def test_on_every_ipv6_address_it_takes_ipv4_too_and_says_that_it_is_open():
    service = Service("--host", "::", "--allow-anonymous")
    service.is_ready = lambda: "listens" in service.log
    with service:
        for host in ("127.0.0.1", "[::1]"):
            reply = httpx.get(f"http://{host}:{service.port}/readyz", trust_env=False, timeout=60)
            assert reply.status_code == 200
        assert service.log.splitlines()[0].endswith("anyone who can reach it, without a token")


class TlsService(Service):
    def __init__(self, certificate):
        key = certificate.with_suffix(".key")
        super().__init__("--tls-cert", str(certificate), env={"GRADWIRE_TLS_KEY": str(key)})
        self.url = self.url.replace("http:", "https:")


def test_tls_carries_large_steps_for_callers_that_trust_the_certificate(tmp_path):
    certificate = make_certificate(tmp_path)
    trusting = ssl.create_default_context(cafile=certificate)
    grads = np.arange(400_000.0)
    with TlsService(certificate) as service:
        assert service.url in service.log
        with Client(service.url, tls=trusting) as client:
            session = client.create(np.zeros_like(grads), optimizer={"name": "sgd", "lr": 1})
            np.testing.assert_array_equal(session.step(grads), -grads)
        with Client(service.url, patience=0) as client, pytest.raises(Unreachable, match="CERTIF"):
            client.create(grads)
        with pytest.raises(httpx.TransportError):
            httpx.get(service.url.replace("https:", "http:"), trust_env=False)


def test_readiness_follows_the_store_and_ctrl_c_ends_it_cleanly(own_redis):
    with Service(redis=own_redis.url) as service, connect(service) as http:
        own_redis.kill()
        assert str(own_redis.port) not in problem(http.get("/readyz"), 503)["detail"]
        assert http.get("/healthz").status_code == 200

        own_redis.start()
        wait_until(service.is_ready, "the service is ready again")
        assert http.post(f"{create(http)}/step", json=STEP).status_code == 200

        (process := psutil.Process(service.pid)).send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert "Traceback" not in service.log


def test_workers_end_with_a_killed_supervisor_and_free_the_port():
    with Service("--workers", "2") as service:
        supervisor = psutil.Process(service.pid)
        children = supervisor.children()
        supervisor.kill()
        try:
            wait_until(lambda: not any(map(holds_a_socket, children)), "the port is free")
        finally:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        service.restart()


def holds_a_socket(process):
    with suppress(psutil.NoSuchProcess):
        return bool(process.net_connections())
    return False
