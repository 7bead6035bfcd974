"""An idle connection stays open for as long as it is set to, and never holds up a shutdown."""

import socket
import ssl
import time

import pytest

from gradwire.protocol.errors import Invalid
from gradwire_service.asgi import create_app
from tests.operations.tools import begun, head, read_log, read_reply
from tests.support.redis_servers import make_certificate
from tests.support.service import Service

HEALTH = head("GET", "/healthz")


@pytest.mark.slow
def test_an_idle_connection_is_closed_but_not_early():
    with Service("--keep-alive-seconds", "1", "--max-stall-seconds", "100000") as service:
        began = time.monotonic()
        with begun(service, b"") as line:
            assert line.recv(1) == b""
        assert time.monotonic() - began > 0.99


@pytest.mark.slow
def test_idle_connections_outlast_the_stall_limit_and_do_not_delay_a_shutdown(tmp_path):
    certificate = make_certificate(tmp_path)
    tls = "--tls-cert", str(certificate), "--tls-key", str(certificate.with_suffix(".key"))
    service = Service(
        *tls, "--max-stall-seconds", "0.5", env={"GRADWIRE_KEEP_ALIVE_SECONDS": "620s"}
    )
    service.url = service.url.replace("http:", "https:")
    trusting = ssl.create_default_context(cafile=certificate)

    def connect():
        plain = socket.create_connection(("127.0.0.1", service.port), 60)
        return trusting.wrap_socket(plain, server_hostname="127.0.0.1")

    with service, connect() as unused, connect() as used, connect() as untidy, connect() as stalled:
        for line, request in ((used, HEALTH), (untidy, HEALTH + b"\r\n")):
            line.sendall(request)
            assert read_reply(line).status_code == 200
        stalled.sendall(HEALTH[:10])
        assert stalled.recv(1) == b""

        for line in (unused, used, untidy):
            line.sendall(HEALTH)
            assert read_reply(line).status_code == 200
        assert service.terminate() == 0
        assert read_log(service) == []  # It logs an error if the time for draining runs out.


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "10m", "600ms"])
def test_a_time_that_is_no_number_of_seconds_is_refused(monkeypatch, seconds):
    monkeypatch.setenv("GRADWIRE_KEEP_ALIVE_SECONDS", seconds)
    with pytest.raises(Invalid, match=r"KEEP_ALIVE_SECONDS.*seconds above 0"):
        create_app()
