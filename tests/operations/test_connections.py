"""Callers that stall or vanish hold nothing and change nothing."""

import json
import urllib.error
import urllib.request

import psutil
import pytest

from tests.operations.tools import (
    RAW,
    SAFETENSORS,
    begun,
    connect,
    create,
    head,
    problem,
    read_log,
    read_metrics,
    read_reply,
)
from tests.support.redis_servers import wait_until
from tests.support.service import Service

pytestmark = pytest.mark.slow

VALUES = 400_000  # Several chunks, so that some reach the store before the body ends.


@pytest.fixture(scope="module")
def impatient(redis):
    with Service("--max-stall-seconds", "2", redis=redis.url) as service:
        yield service


@pytest.fixture
def http(impatient):
    """After each test, all memory is back and the service has seen no fault in itself."""
    earlier = len(read_log(impatient))
    with connect(impatient) as http:
        yield http
        wait_until(lambda: not read_metrics(http)["in_flight_bytes"], "its memory is back")
    assert [line for line in read_log(impatient)[earlier:] if line["level"] == "error"] == []


def wait_until_dropped(service, line):
    address, process = line.getsockname(), psutil.Process(service.pid)
    service.status_of("/healthz")  # By now it has accepted the connection.
    wait_until(
        lambda: all(held.raddr != address for held in process.net_connections()),
        "the service drops the connection",
    )


def half_a_step(path, headers):
    return head("POST", f"{path}/step", 8 * VALUES, headers) + b" " * (6 * VALUES)


@pytest.mark.parametrize("headers", [{}, RAW, SAFETENSORS], ids=["json", "raw", "safetensors"])
def test_a_stalled_upload_is_told_so_and_leaves_no_trace(impatient, http, redis, headers):
    path = create(http, shapes={"w": [VALUES]})
    with redis.client() as store, begun(impatient, half_a_step(path, headers)) as line:
        reply = read_reply(line)
        assert problem(reply, 408)["limit"] == "max_stall_seconds"
        assert reply.headers["Retry-After"] == "1"
        wait_until_dropped(impatient, line)
        assert store.keys(f"*{path.rpartition('/')[2]}*chunk*") == []
    assert http.get(path).json()["step"] == 0


def test_a_truncated_upload_changes_nothing(impatient, http):
    path = create(http, shapes={"w": [VALUES]})
    with begun(impatient, half_a_step(path, RAW)):
        pass
    reply = http.post(f"{path}/step?step=0", content=bytes(8 * VALUES), headers=RAW)
    assert reply.headers["Gradwire-Step"] == "1"


def test_parts_that_are_never_committed_give_their_memory_back(impatient, http):
    path = create(http, shapes={"w": [VALUES]})
    query = "step=0&part_size=65536"
    parts = [head("PUT", f"{path}/parts/a/{n}?{query}", 1 << 19, RAW) for n in range(2)]
    with begun(impatient, b"".join(part + bytes(1 << 19) for part in parts)) as line:
        assert line.recv(12) == b"HTTP/1.1 200"
    assert http.get(path).json()["step"] == 0


def test_a_caller_that_stops_reading_is_dropped(impatient, http):
    path = create(http, shapes={"w": [4_000_000]}, optimizer="adam")
    with begun(impatient, head("GET", f"{path}/checkpoint")) as line:
        assert line.recv(12) == b"HTTP/1.1 200"
        wait_until_dropped(impatient, line)


def test_a_request_that_stalls_in_its_headers_is_dropped(impatient, http):
    with begun(impatient, b"GET /healthz HTTP/1.1\r\nHo") as line:
        wait_until_dropped(impatient, line)


def test_a_refused_upload_that_then_stalls_is_dropped(impatient, http):
    with begun(impatient, head("POST", "/v1/sessions", 1 << 40)) as line:
        problem(read_reply(line), 413)
        line.sendall(b"{")
        wait_until_dropped(impatient, line)


def test_endless_headers_are_cut_off(impatient, http):
    with begun(impatient, b"GET /healthz HTTP/1.1\r\n") as line, pytest.raises(ConnectionError):
        for _ in range(1000):
            line.sendall(b"X-Padding: " + b"a" * 50_000 + b"\r\n")


def test_a_caller_that_reads_only_after_sending_all_still_gets_its_refusal(impatient, http):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        direct.open(f"{impatient.url}/v1/sessions", bytes(70_000_000))
    assert json.load(refusal.value)["limit"] == "max_json_bytes"
