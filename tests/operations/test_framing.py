"""The service frames HTTP/1.1 itself, so each way of framing a request is tried here."""

import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.operations.tools import STEP, begun, create, head, problem, read_reply

BODY = json.dumps(STEP).encode()
DELTAS = {"w": [-0.5, 0.5]}
CHUNKED = b"Transfer-Encoding: chunked"
CLOSE = {"Connection": "close"}


def step_with(path, *lines):
    first = f"POST {path}/step HTTP/1.1".encode()
    return b"\r\n".join([first, b"Host: localhost", *lines, b"", b""])


def in_chunks(*pieces):
    return b"".join(b"%X;a=b\r\n%b\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\n"


def read_to_end(line):
    return line.makefile("rb").read()


@settings(max_examples=40)
@given(st.data())
def test_pipelined_requests_are_answered_in_turn_however_they_are_cut(service, http, data):
    path = create(http)
    stream = b"".join(
        [
            step_with(path, CHUNKED) + in_chunks(BODY[:1], BODY[1:]) + b"X-Trailer: a\r\n\r\n",
            head("POST", "/v1/unknown", len(BODY)) + BODY + b"\r\n",
            step_with("/v1/sessions/absent", CHUNKED) + in_chunks(BODY) + b"\r\n",
            head("HEAD", "/healthz"),
            head("POST", f"{path}/step", len(BODY), CLOSE) + BODY,
        ]
    )
    cuts = sorted(data.draw(st.sets(st.integers(0, len(stream)), max_size=12)))
    with begun(service, b"") as line:
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
            line.sendall(stream[start:stop])
            http.get("/healthz")  # So that the service has read this piece alone.
        replies = read_to_end(line).split(b"HTTP/1.1 ")[1:]

    assert [int(reply[:3]) for reply in replies] == [200, 404, 404, 200, 200]
    first, *_, to_head, resent = (reply.partition(b"\r\n\r\n")[2] for reply in replies)
    assert to_head == b""
    assert json.loads(first)["deltas"] == json.loads(resent)["deltas"] == DELTAS


@pytest.mark.parametrize(
    ("lines", "body"),
    [
        ([CHUNKED, b"Content-Length: 4"], in_chunks(BODY) + b"\r\n"),
        ([b"Content-Length: 4", b"Content-Length: %d" % len(BODY)], BODY),
        ([b"Content-Length: +%d" % len(BODY)], BODY),
        ([b"Content-Length : %d" % len(BODY)], BODY),
        ([b"Content-Length: " + b"9" * 30], BODY),
        ([b"Transfer-Encoding: gzip, chunked"], in_chunks(BODY) + b"\r\n"),
        ([b"Transfer-Encoding: gzip", CHUNKED], in_chunks(BODY) + b"\r\n"),
        ([CHUNKED], b"0x" + in_chunks(BODY) + b"\r\n"),
        ([CHUNKED], in_chunks(BODY).replace(b";a=b\r\n", b"\n") + b"\r\n"),
        ([CHUNKED], in_chunks(BODY).replace(b"}\r\n", b"} \r\n") + b"\r\n"),
    ],
    ids=range(10),
)
def test_an_ambiguous_length_is_refused_and_ends_the_connection(service, http, lines, body):
    path = create(http)
    with begun(service, step_with(path, *lines) + body + head("DELETE", path)) as line:
        problem(read_reply(line), 400)
        assert read_to_end(line) == b""
    assert http.get(path).json()["step"] == 0


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
        b"GET /\xff HTTP/1.1\r\n\r\n",
        b"PING\r\n\r\n",
    ],
    ids=["TLS", "not ASCII", "another protocol"],
)
def test_what_is_not_http_is_told_so(service, data):
    with begun(service, data) as line:
        assert "HTTP" in problem(read_reply(line), 400)["detail"]


def test_a_caller_that_asks_first_is_told_to_go_ahead(service, http):
    asking = head("POST", f"{create(http)}/step", len(BODY), {"Expect": "100-continue"})
    with begun(service, asking) as line:
        assert line.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        line.sendall(BODY)
        assert read_reply(line).json()["deltas"] == DELTAS


def test_an_offer_of_http2_as_java_makes_it_is_ignored(service, http):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    with begun(service, head("POST", f"{create(http)}/step", len(BODY), offer) + BODY) as line:
        assert read_reply(line).json()["deltas"] == DELTAS
