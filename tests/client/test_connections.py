"""URLs, tokens, TLS, proxies, threads, fork and refusals in mid-upload."""

import asyncio
import gzip
import multiprocessing
import os
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import gradwire
from gradwire import AsyncClient, Client
from gradwire.transport.endpoint import Endpoint
from tests.client.models import ADAMW, MIXED, SMALL, bits, draw, run, start
from tests.support.programs import program
from tests.support.proxy import Proxy, answer, relay
from tests.support.service import Service


@pytest.fixture
def proxy_variable(proxy, monkeypatch):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", proxy.url)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *options.split(), "-keyout", path, "-out", path]
    subprocess.run(command, check=True, capture_output=True)
    return path


@pytest.fixture
def secure(service, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    with Proxy(service.port, tls=context) as proxy:
        yield proxy


@pytest.mark.parametrize("form", ["http://127.0.0.1:{}/", " localhost:{}", "127.0.0.1:{}/v1/"])
def test_urls_as_people_write_them(client, service, monkeypatch, form):
    monkeypatch.setenv("GRADWIRE_URL", form.format(service.port))
    with Client() as own:
        assert run(own, [1]) == run(client, [1])


@pytest.mark.parametrize(
    "url", ["redis://127.0.0.1", "http://", "http://me:hush@127.0.0.1", "127.0.0.1:x"]
)
def test_a_bad_url_is_refused_without_repeating_a_secret(url):
    with pytest.raises(gradwire.Invalid, match="URL") as refusal:
        Client(url)
    assert "hush" not in str(refusal.value)


def test_a_token_cannot_add_a_header():
    with pytest.raises(gradwire.Invalid, match="token"):
        Client(token="secret\r\nX-Other: 1")


@pytest.mark.slow
def test_tokens(client, monkeypatch):
    with Service(env={"GRADWIRE_TOKENS": "ada:a-long-enough-secret"}) as service:
        with Client(service.url, "wrong") as stranger, pytest.raises(gradwire.Unauthorized):
            stranger.sessions()
        monkeypatch.setenv("GRADWIRE_TOKEN", "a-long-enough-secret\n")
        with Client(service.url) as ada:
            assert run(ada, [1]) == run(client, [1])


@pytest.mark.parametrize("parts", [False, True])
def test_tls(client, secure, certificate, parts):
    shapes = MIXED | {"vast": (1_500_000,)}
    with Client(secure.url, tls=ssl.create_default_context(cafile=certificate), parts=parts) as own:
        assert run(own, [1, 2], shapes) == run(client, [1, 2], shapes)
        assert run(own, [1, 2]) == run(client, [1, 2])


def test_an_unknown_certificate_is_not_trusted(secure):
    with Client(secure.url, patience=0) as own:
        for call in own.sessions, lambda: own.restore(b"sent the lean way"):
            with pytest.raises(gradwire.Unreachable, match="certificate"):
                call()
    assert not secure.requests


def test_a_local_url_ignores_the_proxy_variable(client, service, proxy, proxy_variable):
    with Client(service.url) as own:
        assert run(own, [1]) == run(client, [1])
    assert not proxy.requests


@pytest.mark.parametrize("parts", [None, True])
def test_a_remote_url_goes_through_the_proxy(client, proxy, proxy_variable, parts):
    with Client("http://gradwire.invalid", parts=parts) as own:
        assert run(own, [1, 2], MIXED) == run(client, [1, 2], MIXED)
    assert proxy.count("/step") == 2


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "proxied"),
    [
        ("10.0.0.0/8", "10.1.2.3:8000", "11.0.0.1"),
        ("10.1.2.3/16", "10.1.9.9", "10.2.0.1"),
        ("10.0.0.0/255.0.0.0", "[::ffff:10.1.2.3]", "ten.example"),
        ("10.1.2.3", "10.1.2.3:8000", "10.1.2.30"),
        ("192.168.*", "192.168.4.5", "192.169.4.5"),
        ("fd00::/8", "[fd12::1]:8000", "[fe80::1]"),
        ("[fd00::]/8", "[fd12::1]", "10.1.2.3"),
        ("fd00:0::1", "[fd00::1]:8000", "[fd00::2]"),
        ("[fd00::1]", "[fd00::1]", "[fd00::11]"),
        ("[fd00::1]:8000", "[fd00::1]:8000", "[fd00::1]:9000"),
        ("gpu.example:8000", "gpu.example:8000", "gpu.example"),
        ("gpu.example:80", "gpu.example", "gpu.example:8000"),
        ("corp.example", "gpu.corp.example", "notcorp.example"),
        (".corp.example", "corp.example", "corp.example.net"),
        ("*.corp.example", "a.gpu.corp.example", "notcorp.example"),
        ("CORP.example", "GPU.corp.example.", "example"),
        ("corp.example.", "corp.example", "example"),
        ("http://gpu.example/", "gpu.example", "cpu.example"),
        ("a.example , 10.0.0.0/8,", "10.1.2.3", "b.example"),
        ("a.example b.example;c.example", "b.example", "d.example"),
        ('"a.example,b.example"', "a.example", "c.example"),
        ("10.0.0.0/99,[,.", "localhost.", "10.1.2.3"),
        ("a.example,*", "10.1.2.3", None),
    ],
)
def test_no_proxy_as_people_write_it(monkeypatch, no_proxy, exempt, proxied):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("NO_PROXY", no_proxy)
    monkeypatch.setenv("http_proxy", "proxy.invalid:3128")
    assert Endpoint(exempt, "secret", None).proxy is None
    assert proxied is None or Endpoint(proxied, "", None).proxy == "http://proxy.invalid:3128"


def keepalives(proxy):
    """SO_KEEPALIVE and the seconds between probes, of this process's sockets to `proxy`."""
    found = []
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as s:
            if s.getpeername() == ("127.0.0.1", proxy.port):
                is_on = bool(s.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
                found.append((is_on, s.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL)))
    return found


@pytest.mark.parametrize(("is_forward", "connections"), [(False, 2), (True, 1)])
def test_every_connection_has_tcp_keepalive(proxy, proxy_variable, is_forward, connections):
    url = "http://gradwire.invalid" if is_forward else proxy.url

    async def with_asyncio():
        async with AsyncClient(url) as twin:
            await twin.create(np.ones(1))
            return keepalives(proxy)

    with Client(url) as own:
        own.create(np.ones(1))
        found = keepalives(proxy)
    assert found == asyncio.run(with_asyncio()) == [(True, 10)] * connections


def raw_reply(before=b"", version="1.1", lines=(), change=lambda body: body):
    """A fault: relay with this around the reply, and keep the connection open whatever it says."""

    def fault(exchange):
        status, headers, body = exchange.forward()
        body = change(body)
        fields = [f"{name}: {value}" for name, value in headers.items()]
        head = [f"HTTP/{version} {status} OK", *fields, *lines, f"Content-Length: {len(body)}"]
        exchange.wfile.write(before + "\r\n".join([*head, "", ""]).encode() + body)

    return fault


INTERIM = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"


@pytest.mark.parametrize(
    ("fault", "is_kept"),
    [
        (raw_reply(before=INTERIM), True),
        (raw_reply(lines=["Connection: Upgrade, Close"]), False),
        (raw_reply(lines=["Connection: close", "Connection: Upgrade"]), False),
        (raw_reply(lines=["Connection: not-close"]), True),
        (raw_reply(version="1.0"), False),
        (raw_reply(version="1.0", lines=["Connection: Keep-Alive"]), True),
    ],
    ids=["1xx", "list", "two lines", "other option", "1.0", "1.0 kept alive"],
)
def test_a_connection_is_used_again_only_where_http_allows(
    client, impatient, proxy, fault, is_kept
):
    session, params = start(impatient)
    opened = len(proxy.connections)
    proxy.once(fault)
    for seed in 1, 2:
        session.update(params, draw(SMALL, seed))
    assert (proxy.count("/step"), len(proxy.connections) == opened) == (2, is_kept)
    assert bits(params) == run(client, [1, 2])


def test_a_proxy_may_compress_replies_unasked(client, impatient, proxy):
    gzipped = raw_reply(lines=["Content-Encoding: gzip"], change=gzip.compress)
    proxy.choose = lambda exchange: relay if exchange.command == "DELETE" else gzipped
    assert run(impatient, [1, 2]) == run(client, [1, 2])


def test_a_get_or_a_delete_declares_no_body(proxied, proxy):
    def note(exchange):
        if exchange.command in ("GET", "DELETE"):
            declared.append(
                [h in exchange.headers for h in ("Content-Length", "Transfer-Encoding")]
            )
        return relay

    declared, proxy.choose = [], note
    run(proxied, [1])
    assert declared == [[False, False]] * 2


def test_one_connection_serves_every_step_and_is_replaced_when_closed(client, impatient, proxy):
    session, params = start(impatient)
    opened = len(proxy.connections)
    for seed in 1, 2:
        session.update(params, draw(SMALL, seed))
    assert len(proxy.connections) == opened
    proxy.cut_connections()
    session.update(params, draw(SMALL, 3))
    assert bits(params) == run(client, [1, 2, 3])


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_async_client_outlives_its_event_loop(client, service):
    twin, params = AsyncClient(service.url), draw(SMALL, 0)
    session = asyncio.run(twin.create(params, optimizer=ADAMW))
    asyncio.run(session.update(params, draw(SMALL, 1)))
    assert bits(asyncio.run(session.params())) == run(client, [1])
    asyncio.run(twin.close())


def test_threads_share_a_client(client):
    def train(seed):
        return run(client, range(seed, seed + 10), MIXED)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, range(4))) == list(map(train, range(4)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_opens_its_own_connections(proxied, proxy):
    expected = run(proxied, [1, 2])
    opened = len(proxy.connections)

    def train():
        assert run(proxied, [1, 2]) == expected
        proxied.close()

    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    assert (child.exitcode, run(proxied, [1, 2])) == (0, expected)
    assert len(proxy.connections) == 2 * opened


PROBLEM = (
    b'{"type":"urn:gradwire:too-large","status":413,"detail":"Too much.","limit":"body_bytes"}',
    {"Content-Type": "application/problem+json"},
)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(answer(413, *PROBLEM), "Too much"), (answer(413), "client_max_body_size")],
)
def test_a_refusal_in_mid_upload_is_shown(proxy, fault, message):
    params = np.zeros(2_000_000)
    with Client(proxy.url, patience=0, parts=False) as own:
        session = own.create(shapes={"w": params.shape})
        for call in session.step, session.set_params:
            proxy.once(fault)
            with pytest.raises(gradwire.TooLarge, match=message):
                call(params)

    async def upload():
        async with AsyncClient(proxy.url, patience=0) as twin:
            await twin.restore(params.tobytes())

    proxy.once(fault)
    with pytest.raises(gradwire.TooLarge, match=message):
        asyncio.run(upload())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (answer(200), "not Gradwire's"),
        (answer(404), "answered 404.*Check the URL"),
        (answer(301, headers={"Location": "https://127.0.0.1/"}), "redirects to, https://127"),
    ],
)
def test_another_server_at_the_url_is_named_as_such(proxied, proxy, fault, message):
    proxy.once(fault)
    with pytest.raises(gradwire.GradwireError, match=message):
        proxied.sessions()
