"""What the tests of operating a service share."""

import http.client
import json
import socket
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support import preloaded
from tests.support.redis_servers import wait_until
from tests.support.server import PATIENCE_SECONDS, clean_environment

RAW = {"Content-Type": "application/octet-stream"}
SAFETENSORS = {"Content-Type": "application/x-safetensors"}
STEP = {"step": 0, "grads": {"w": [0.5, -0.5]}}


def connect(service, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    options = {"trust_env": False, "verify": False, "timeout": PATIENCE_SECONDS}
    staying = httpx.Limits(keepalive_expiry=60)
    return httpx.Client(base_url=service.url, headers=headers, limits=staying, **options)


@contextmanager
def connect_and_clean_up(service):
    with connect(service) as http:
        yield http
        for session in http.get("/v1/sessions").json()["sessions"]:
            http.delete(f"/v1/sessions/{session['id']}")
        wait_until(lambda: not in_flight(http), "every request has given its memory back")


def in_flight(http):
    return read_metrics(http)["in_flight_bytes"]


def create(http, **settings):
    """The path of a new session, whose deltas are minus its gradients."""
    tensors = {} if "shapes" in settings else {"params": {"w": [1, 2]}}
    body = {"optimizer": {"name": "sgd", "lr": 1}, **tensors, **settings}
    reply = http.post("/v1/sessions", json=body)
    assert reply.status_code == 201, reply.text
    return f"/v1/sessions/{reply.json()['id']}"


def problem(reply, status):
    assert reply.status_code == status, reply.text
    assert reply.headers["Content-Type"] == "application/problem+json"
    return reply.json()


def head(method, path, length=0, headers=None):
    fields = {"Host": "localhost", "Content-Length": length, **(headers or {})}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode()


@contextmanager
def begun(service, data):
    """A connection that has sent these bytes, and sends no more by itself."""
    with socket.create_connection(("127.0.0.1", service.port), PATIENCE_SECONDS / 2) as line:
        line.sendall(data)
        yield line


def read_reply(line):
    with http.client.HTTPResponse(line) as reply:
        reply.begin()
        return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())


def read_metrics(http):
    """Each sample's value, under its name followed by the values of its labels."""
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return {
        " ".join([sample.name.removeprefix("gradwire_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def read_log(service):
    """All lines after the first, which says where the service listens."""
    return [json.loads(line) for line in service.log.split("\n")[1:-1]]


def refusal_to_start(service):
    """The one line that a service prints as it gives up."""
    environment = clean_environment(**service.env)
    ended = preloaded.run(
        service.command, service.preloaded, env=environment, timeout=PATIENCE_SECONDS
    )
    assert ended.returncode != 0
    assert ended.stdout == ""
    (line,) = ended.stderr.splitlines()
    return line
