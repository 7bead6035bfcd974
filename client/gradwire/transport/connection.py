"""HTTP/1.1 on a plain socket, for steps and uploads.

Unlike httpx, it copies no bodies, pipelines requests, and reads while it writes.
"""

import socket
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from gradwire.protocol import buffers
from gradwire.protocol.loopback import skip_pacing
from gradwire.transport.effects import Operation, Ready
from gradwire.transport.endpoint import Endpoint
from gradwire.transport.keepalive import keep_alive
from gradwire.transport.messages import Reply, Request, Withdrawn

SUPPORTED = hasattr(socket.socket, "sendmsg")

_MOST_PIECES = 1024  # IOV_MAX
_HEAD_READ = 1 << 14
_LONGEST_HEAD = 1 << 20
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class NeedsHttpx(Exception):
    """A reply has no plain Content-Length, or is compressed, so only httpx can read it."""

    def __init__(self, status: int) -> None:
        self.status = status


class Connection:
    """One non-blocking socket, used by one caller at a time.

    It closes itself after any failure, so an open one is always ready for a new request.
    """

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        """Blocks until connected."""
        began = time.perf_counter()
        self._socket = _connect(endpoint.host, endpoint.port, timeout)
        self.seconds_to_connect = time.perf_counter() - began
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(self._socket)
        if endpoint.tls:
            self._socket = endpoint.tls.wrap_socket(self._socket, server_hostname=endpoint.host)
        self._socket.setblocking(False)
        self._tls = self._socket if isinstance(self._socket, ssl.SSLSocket) else None
        self._descriptor = self._socket.fileno()
        self._prefix = endpoint.prefix
        self._common = _header_lines({"Host": endpoint.authority, **endpoint.headers}.items())
        self._headers: Mapping[str, str] | None = None
        self._header_lines = ""
        self._outgoing: list[memoryview] = []
        self._more = False
        self._begun = 0
        self._incoming = b""
        self._reply: Reply | None = None
        self._filled = 0
        self._persists = True
        self.is_open = True
        self.used_at = 0.0

    def close(self) -> None:
        self.is_open = False
        self._socket.close()

    def limit_sending(self, nbytes: int) -> None:
        """From now on, the system no longer sizes this socket's send buffer by itself."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, nbytes)

    def exchange(
        self, requests: Sequence[Request], take: Callable[[Reply], None], timeout: float
    ) -> Operation[None]:
        """Pipeline the requests, and call `take` with each reply in turn.

        It returns early if a reply says that the server will close the connection. If a request is
        withdrawn, those before it are still answered, so that none of them can arrive late.
        """
        batches = self._batches(requests)
        writing, reusable, answered, is_withdrawn = True, True, 0, False
        try:
            while reusable and answered < len(requests):
                try:
                    writing = writing and self._write(batches)
                except (ConnectionError, ssl.SSLError):
                    # A server that refuses a body may hang up before reading it all. Its reply can
                    # still be read.
                    writing = False
                except Withdrawn:
                    writing, is_withdrawn, requests = False, True, requests[: self._begun]
                    continue
                if not (yield Ready(self._descriptor, writing, timeout)):
                    continue
                self._read()
                while reusable and (reply := self._next_reply(requests[answered].into)):
                    take(reply)
                    reusable = self._persists
                    if (answered := answered + 1) == len(requests):
                        break
            if is_withdrawn:
                raise Withdrawn
        except BaseException:
            self.close()
            raise
        if writing or not reusable or self._outgoing or self._incoming:
            self.close()
        self.used_at = time.monotonic()

    def _batches(self, requests: Sequence[Request]) -> Iterator[tuple[list[memoryview], bool]]:
        """Each batch of bytes, and whether more follow."""
        for place, request in enumerate(requests):
            self._begun = place
            if request.headers is not self._headers:  # Steps share their headers.
                self._header_lines = self._common + _header_lines(request.headers.items())
                self._headers = request.headers
            head = (
                f"{request.method} {self._prefix}{request.target} HTTP/1.1\r\n"
                f"{self._header_lines}Content-Length: {request.length}\r\n\r\n"
            )
            first, left = [memoryview(head.encode())], request.length
            more = request is not requests[-1]
            for batch in request.body():
                left -= sum(map(len, batch))
                yield first + batch, more or left > 0
                first = []
            if first:
                yield first, more

    def _write(self, batches: Iterator[tuple[list[memoryview], bool]]) -> bool:
        """Write as much of one batch as the socket accepts. Returns whether anything is left."""
        if not self._outgoing:
            self._outgoing, self._more = next(batches)
        pieces = self._outgoing
        try:
            while pieces:
                if self._tls:
                    sent = self._tls.send(pieces[0]) if pieces[0] else 0
                else:
                    sent = self._socket.sendmsg(pieces[:_MOST_PIECES])
                if not _drop_sent(pieces, sent) and not self._tls:
                    break
        except _WOULD_BLOCK:
            pass
        return self._more or bool(pieces)

    def _read(self) -> None:
        """Read into the body that is under way or, between bodies, into `_incoming`."""
        try:
            if self._reply:
                count = self._socket.recv_into(self._reply.body[self._filled :])
                self._filled += count
            else:
                data = self._socket.recv(_HEAD_READ)
                self._incoming += data
                count = len(data)
        except _WOULD_BLOCK:
            return
        if not count:
            raise ConnectionError("the connection closed before the reply was complete")
        if self._tls and (decrypted := self._tls.pending()):  # `poll` cannot see these.
            self._incoming += self._tls.recv(decrypted)

    def _next_reply(self, into: memoryview | None) -> Reply | None:
        """The next reply, if all of it has been read."""
        while (reply := self._reply) is None:
            head, found, rest = self._incoming.partition(b"\r\n\r\n")
            if not found:
                if len(head) > _LONGEST_HEAD:
                    raise ConnectionError("the reply is not HTTP")
                return None
            self._incoming, self._filled = rest, 0
            version, status, headers = _parse(head)
            if status >= 200:  # A 1xx has no body, and the real reply follows it.
                self._reply = Reply(status, headers, _body_buffer(status, headers, into))
                self._persists = _persists(version, headers.get("connection"))
        if self._incoming:
            start = self._incoming[: len(reply.body) - self._filled]
            reply.body[self._filled : self._filled + len(start)] = start
            self._filled += len(start)
            self._incoming = self._incoming[len(start) :]
        if self._filled < len(reply.body):
            return None
        self._reply = None
        return reply


def _connect(host: str, port: int, timeout: float) -> socket.socket:
    """As `socket.create_connection`, which cannot set an option before it connects."""
    failure = OSError(f"{host} has no address")
    for family, kind, number, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            with ExitStack() as unless_connected:
                tcp = unless_connected.enter_context(socket.socket(family, kind, number))
                tcp.settimeout(timeout)
                skip_pacing(tcp, str(address[0]))
                tcp.connect(address)
                unless_connected.pop_all()
                return tcp
        except OSError as error:
            failure = error
    raise failure


def _header_lines(headers: Iterable[tuple[str, str]]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in headers])


def _drop_sent(pieces: list[memoryview], sent: int) -> bool:
    """Remove `sent` bytes from `pieces`. Returns whether they ended on a piece's boundary."""
    for whole, piece in enumerate(pieces):
        if sent < len(piece):
            pieces[: whole + 1] = [piece[sent:]]
            return not sent
        sent -= len(piece)
    pieces.clear()
    return True


def _parse(head: bytes) -> tuple[str, int, dict[str, str]]:
    """The version, the status, and the headers, with those of one name joined into a list."""
    first, *lines = head.decode("latin-1").split("\r\n")
    if not (first.startswith("HTTP/1.") and first[9:12].isdecimal()):
        raise ConnectionError("the reply is not HTTP")
    headers: dict[str, str] = {}
    for line in lines:
        name, _, value = line.partition(":")
        if (name := name.lower()) in headers:
            value = f"{headers[name]},{value}"
        headers[name] = value.strip()
    return first[5:8], int(first[9:12]), headers


def _body_buffer(status: int, headers: dict[str, str], into: memoryview | None) -> memoryview:
    if status in (204, 304):
        return memoryview(bytearray())
    length = headers.get("content-length", "")
    if not length.isdecimal() or "transfer-encoding" in headers or "content-encoding" in headers:
        raise NeedsHttpx(status)
    return (
        into if into is not None and len(into) == int(length) else buffers.empty(int(length)).data
    )


def _persists(version: str, connection: str | None) -> bool:
    """Whether the server will read another request on this connection (RFC 9112, section 9.3)."""
    if connection is None:
        return version != "1.0"
    options = [option.strip() for option in connection.lower().split(",")]
    return "close" not in options and (version != "1.0" or "keep-alive" in options)
