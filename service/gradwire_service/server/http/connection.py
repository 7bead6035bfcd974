"""Parses the requests on one connection, and writes the application's replies."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Callable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import unquote

import httptools
from starlette.requests import ClientDisconnect, empty_receive
from starlette.types import Message, Scope

from gradwire.protocol.errors import PROBLEM_TYPE, GradwireError, Refused, TooLarge
from gradwire_service.api.app import App
from gradwire_service.api.body import ASGI_VERSION, BODY
from gradwire_service.server.http.body import SocketBody
from gradwire_service.server.http.head import Head
from gradwire_service.server.http.stream import INBOX_BYTES, Stream

_CLOSING_SECONDS = 75
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_END_OF_HEAD = b"\r\n\r\n"
_ENCRYPTED_AT_ONCE = 1 << 20
_LONGEST_URL = (64 << 10) - 1  # httptools parses no more.
_AUTHORITY = re.compile(rb"https?://([^/?#@]+)(?:[/?]|$)", re.IGNORECASE).match
_LINGER_BYTES, _LINGER_SECONDS = 4 << 20, 1


class _UrlTooLong(TooLarge):
    status = 414


class Connection(Stream):
    """Serves one connection's requests in order. `on_start` is given the task that does so.

    That task ends only once the socket is closed and no request is under way.
    """

    def __init__(
        self,
        app: App,
        keep_alive_seconds: float,
        on_start: Callable[["Connection", asyncio.Task[None]], None],
    ) -> None:
        super().__init__(app.replica.limits.max_stall_seconds, keep_alive_seconds)
        self._app, self._on_start = app, on_start
        self._keeps_alive = self._is_idle = True
        self._last_head: tuple[tuple[bytes, bytes], Head] | None = None
        """Saves parsing the headers again, since only the URL changes from step to step."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._address = transport.get_extra_info("sockname")
        self._on_start(self, self._loop.create_task(self._serve()))
        if self._app.replica.draining:  # Its TLS handshake ended after the others were told.
            self.shutdown()

    def shutdown(self) -> None:
        """Close after the request under way, if any. uvicorn calls this when it stops."""
        if not self._app.replica.draining:  # Or waiting workers would hold up the shutdown.
            self._app.replica.drain()
        self._keeps_alive = False
        if self._is_idle:
            self.close_idle()

    async def _serve(self) -> None:
        try:
            while self._keeps_alive:
                await self._answer(await self._next_request())
        except (ClientDisconnect, TimeoutError, GradwireError):
            pass
        except Exception:
            logging.getLogger("gradwire").exception("A connection failed.")
        finally:
            if self._is_idle or self._app.replica.draining:
                self.close_idle()
            else:
                self.transport.close()
            if self.is_open:  # Closing waits for the peer to take the last reply.
                self._loop.call_later(_CLOSING_SECONDS, self.transport.abort)
        await self.closed()

    async def _next_request(self) -> Scope:
        self._is_idle = True
        try:
            # Some callers end a body with a line break. It does not start a request.
            while (start := await self.peek(self._idle_seconds))[0] in b"\r\n":
                start[:] = start.lstrip(b"\r\n")
            if _END_OF_HEAD not in start:
                Head(bytes(start))  # Fail early on TLS and such, which may never send it.
            text = await self.read_until(_END_OF_HEAD)
            method, target, rest = text.split(b" ", 2)
            if len(target) > _LONGEST_URL:
                raise await self._refuse(
                    _UrlTooLong(f"The URL may have {_LONGEST_URL:,} bytes.", limit="head_bytes")
                )
            if self._last_head is None or self._last_head[0] != (method, rest):
                self._last_head = (method, rest), Head(text)
            head, url = self._last_head[1], httptools.parse_url(target)
            raw_path = url.path or b"/"
            path = unquote(raw_path.decode("ascii"))
            headers = _with_host_of(target, head.headers) if url.host else list(head.headers)
        except OverflowError:
            raise await self._refuse(
                TooLarge(f"The URL and headers may have {INBOX_BYTES:,} bytes.", limit="head_bytes")
            ) from None
        except (httptools.HttpParserError, ValueError, AttributeError) as error:
            raise await self._refuse(
                Refused(f"This is not an HTTP/1.1 request: {error}.")
            ) from None
        self._is_idle = False
        self._keeps_alive &= head.keeps_alive
        return {
            "type": "http",
            "asgi": ASGI_VERSION,
            "http_version": head.version,
            "scheme": "https" if self.is_tls else "http",
            "method": head.method,
            "path": path,
            "raw_path": raw_path,
            "query_string": url.query or b"",
            "headers": headers,
            "server": self._address,
            BODY: SocketBody(self, head.length, head.expects_continue),
        }

    async def _answer(self, scope: Scope) -> None:
        self._body: SocketBody = scope[BODY]
        self._wants_body = scope["method"] != "HEAD"
        self._has_replied = False
        await self._app(scope, empty_receive, self._send)
        self._keeps_alive &= self._has_replied
        if self._has_replied and self._body.can_skip and not self._body.is_done:
            self._is_idle = True
            await self._body.skip()

    async def _send(self, message: Message) -> None:
        """The head waits for the start of the body, so that a small reply is one packet."""
        if "status" in message:
            self._head = self._head_of(message["status"], message["headers"])
            return
        head, self._head = self._head, b""
        body = message.get("body", b"") if self._wants_body else b""
        while self.is_tls and len(body) > _ENCRYPTED_AT_ONCE:  # Bounds the copy that TLS makes.
            await self.write(head, memoryview(body)[:_ENCRYPTED_AT_ONCE])
            head, body = b"", memoryview(body)[_ENCRYPTED_AT_ONCE:]
        await self.write(head, body)
        self._has_replied = not message.get("more_body")

    def _head_of(self, status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
        lines = b"".join(map(b"%b: %b\r\n".__mod__, headers))
        if lines.count(b"\n") != len(headers) or lines.count(b"\r") != len(headers):
            raise ValueError("a header holds a line break")
        is_framed = b"content-length: " in lines or status in (204, 304)
        self._keeps_alive &= is_framed and self._body.can_skip
        ending = b"\r\n" if self._keeps_alive else b"connection: close\r\n\r\n"
        return _start_of_reply(status, int(time.time())) + lines + ending

    async def _refuse(self, error: Refused) -> Refused:
        problem = json.dumps(error.to_problem())
        headers = (
            f"content-type: {PROBLEM_TYPE}\r\ncontent-length: {len(problem)}\r\nconnection: close"
        )
        start = _start_of_reply(error.status, int(time.time()))
        await self.write(start, f"{headers}\r\n\r\n{problem}".encode())
        await self._linger()
        return error

    async def _linger(self) -> None:
        """Discard more input. Closing with unread bytes sends a reset, which can lose the reply."""
        if self.transport.can_write_eof():
            self.transport.write_eof()
        dropped = 0
        while dropped < _LINGER_BYTES:
            dropped += len(unread := await self.peek(_LINGER_SECONDS))
            unread.clear()


@lru_cache(maxsize=16)
def _start_of_reply(status: int, second: int) -> bytes:
    return _STATUS_LINES[status] + f"date: {formatdate(second, usegmt=True)}\r\n".encode()


def _with_host_of(target: bytes, headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Where the target is a whole URL, its host counts in place of the Host header's."""
    if not (authority := _AUTHORITY(target)):
        raise ValueError("its URL needs http or https, and no user name")
    return [(name, authority[1] if name == b"host" else value) for name, value in headers]
