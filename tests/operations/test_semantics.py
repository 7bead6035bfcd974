"""What RFC 9110, 9111 and 9112 ask of a server, apart from framing."""

import json
import socket
from email.utils import format_datetime, parsedate_to_datetime

import pytest

from tests.operations.tools import STEP, begun, create, head, problem, read_reply

BODY = json.dumps(STEP).encode()
READS = ["{}", "{}/params", "{}/checkpoint", "{}/history", "/v1/sessions", "/v1/optimizers"]
READS += ["/healthz", "/readyz", "/metrics", "/openapi.json", "/v1/sessions/absent"]
LONG_AGO = "Sat, 01 Jan 2000 00:00:00 GMT"


def request(*lines, body=b""):
    return "\r\n".join([*lines, "", ""]).encode() + body


def ask(service, *lines, body=b""):
    with begun(service, request(*lines, body=body)) as line:
        return read_reply(line)


def test_every_reply_has_a_date(service, http):
    step = http.post(f"{create(http)}/step", json=STEP)
    for reply in (step, http.get("/"), http.get("/absent"), ask(service, "PING")):
        date = reply.headers["Date"]
        assert format_datetime(parsedate_to_datetime(date), usegmt=True) == date


@pytest.mark.parametrize("route", READS)
def test_head_is_get_without_the_body(service, http, route):
    path = route.format(create(http))
    got, headed = http.get(path), http.head(path)
    assert (headed.status_code, set(headed.headers)) == (got.status_code, set(got.headers))
    assert headed.headers["Content-Type"] == got.headers["Content-Type"]
    with begun(service, head("HEAD", path, headers={"Connection": "close"})) as line:
        assert line.makefile("rb").read().partition(b"\r\n\r\n")[2] == b""


@pytest.mark.parametrize("route", READS)
def test_no_cache_may_keep_a_read(http, route):
    assert http.get(route.format(create(http))).headers["Cache-Control"] == "no-store"


def test_params_vary_with_accept_and_the_dashboards_files_may_be_kept(http):
    assert http.get(f"{create(http)}/params").headers["Vary"] == "Accept"
    assert http.get("/assets/main.js").headers["Cache-Control"] == "no-cache"


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/v1/sessions/a", "GET, HEAD, PATCH, DELETE, OPTIONS"),
        ("/v1/sessions/a/step", "POST, OPTIONS"),
        ("/", "GET, HEAD, OPTIONS"),
    ],
)
def test_options_and_a_405_list_a_routes_methods(http, path, allowed):
    told, refused = http.options(path), http.put(path)
    assert (told.status_code, refused.status_code) == (204, 405)
    assert told.headers["Allow"] == refused.headers["Allow"] == allowed


def test_options_for_the_whole_server(service, http):
    assert ask(service, "OPTIONS * HTTP/1.1", "Host: localhost").status_code == 204
    problem(http.options("/absent"), 404)


@pytest.mark.parametrize("hosts", [[], ["localhost"] * 2, ["site.example", "localhost"]])
def test_a_request_needs_exactly_one_host(service, hosts):
    reply = ask(service, "GET /v1/optimizers HTTP/1.1", *(f"Host: {host}" for host in hosts))
    assert "Host" in problem(reply, 400)["detail"]


@pytest.mark.parametrize(
    ("name", "values", "status"),
    [
        ("Content-Type", ["application/octet-stream", "application/json"], 400),
        ("Idempotency-Key", ["a", "b"], 400),
        ("Origin", ["https://site.example", "http://localhost"], 400),
        ("Content-Encoding", ["gzip", "identity"], 415),
        ("Content-Type", ["application/json"] * 2, 200),
    ],
)
def test_no_line_of_a_repeated_header_is_passed_over(http, name, values, status):
    path, lines = create(http), [("Host", "localhost"), *((name, value) for value in values)]
    assert http.patch(path, content='{"ema": 0.5}', headers=lines).status_code == status
    assert http.get(path).json()["ema"] == (0.5 if status == 200 else None)


def test_the_lines_of_accept_are_one_list(http):
    lines = [("Accept", "application/octet-stream"), ("Accept", "application/json;q=0.5")]
    reply = http.get(f"{create(http)}/params", headers=lines)
    assert reply.headers["Content-Type"] == "application/octet-stream"


@pytest.mark.parametrize(
    ("url", "host", "status"),
    [
        ("http://localhost:1/v1/sessions?limit=1", "site.example", 200),
        ("http://site.example/v1/sessions", "localhost", 403),
        ("HTTP://localhost", "localhost", 200),
        ("http://site.example@localhost/", "localhost", 400),
        ("ftp://localhost/", "localhost", 400),
    ],
)
def test_a_whole_url_names_the_host(service, url, host, status):
    assert ask(service, f"GET {url} HTTP/1.1", f"Host: {host}").status_code == status


def test_a_url_that_is_too_long_is_told_so(service):
    reply = ask(service, f"GET /v1/sessions?after={'a' * 70_000} HTTP/1.1", "Host: localhost")
    assert problem(reply, 414)["limit"] == "head_bytes"


def test_http_1_0_needs_no_host_and_gets_no_100(service, http):
    lines = f"POST {create(http)}/step HTTP/1.0", f"Content-Length: {len(BODY)}"
    with begun(service, request(*lines, "Expect: 100-continue", body=BODY)) as line:
        assert line.makefile("rb").read().startswith(b"HTTP/1.1 200 ")


@pytest.mark.parametrize("rest", [["HTTP/1.0", "Transfer-Encoding: chunked"], ["HTTP/2.0", "A: b"]])
def test_what_a_version_does_not_have_is_refused(service, rest):
    reply = ask(service, f"GET /healthz {rest[0]}", "Host: localhost", rest[1], body=b"0\r\n\r\n")
    problem(reply, 400)


def test_a_caller_that_closes_its_half_still_gets_its_replies(service, http):
    path = create(http)
    with begun(service, head("POST", f"{path}/step", len(BODY)) + BODY + head("GET", path)) as line:
        line.shutdown(socket.SHUT_WR)
        assert line.makefile("rb").read().count(b"HTTP/1.1 200 ") == 2


def test_a_body_that_ends_with_its_connections_half_changes_nothing(service, http):
    path = create(http)
    with begun(service, head("POST", f"{path}/step", len(BODY) + 1) + BODY) as line:
        line.shutdown(socket.SHUT_WR)
        assert line.recv(1) == b""
    assert http.get(path).json()["step"] == 0


def test_a_refusal_of_the_head_reaches_a_caller_that_is_still_sending(service):
    with begun(service, request("POST /v1/sessions HTTP/1.1", "Content-Length: many")) as line:
        problem(read_reply(line), 400)
        for _ in range(100):
            line.sendall(bytes(10_000))
        assert line.recv(1) == b""


@pytest.mark.parametrize(
    ("condition", "status"),
    [
        ({"If-Match": '"seen-before"'}, 412),
        ({"If-Match": "*"}, 400),
        ({"If-None-Match": "*"}, 400),
        ({"If-Unmodified-Since": LONG_AGO}, 400),
        ({"Content-Range": "bytes 0-9/20"}, 400),
    ],
    ids=str,
)
def test_a_condition_on_a_change_is_never_ignored(http, condition, status):
    path = create(http)
    before = http.get(path).json()
    changes = [("PUT", "/params", {"params": {"w": [0, 0]}}), ("PATCH", "", {"ema": 0.5})]
    for method, route, body in [*changes, ("POST", "/step", STEP), ("DELETE", "", None)]:
        reply = http.request(method, path + route, json=body, headers=condition)
        assert next(iter(condition)) in problem(reply, status)["detail"]
    assert http.get(path).json() == before


def test_a_condition_that_holds_lets_the_request_through(http):
    path = create(http)
    assert http.get(path, headers={"If-Match": "*"}).status_code == 200
    assert http.get(path, headers={"If-Modified-Since": LONG_AGO}).status_code == 200
    assert http.delete(path, headers={"If-None-Match": '"another"'}).status_code == 204
