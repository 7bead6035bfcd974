"""One connection's requests, in turn."""

import asyncio
import json
import logging
import re
import time
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import httptools
from starlette.requests import ClientDisconnect
from starlette.types import Message, Scope
from uvicorn import Config
from uvicorn.server import ServerState

from gradwire.protocol.errors import PROBLEM_TYPE, GradwireError, Refused, TooLarge
from gradwire_service.api.http.head import Head
from gradwire_service.api.http.request_body import RequestBody
from gradwire_service.api.http.stream import INBOX_BYTES, Stream

BODY = "gradwire.body"
"""The key of the scope that holds the `RequestBody`."""

_ASGI = {"version": "3.0", "spec_version": "2.4"}
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_END_OF_HEAD = b"\r\n\r\n"
_RECEIVED_AT_ONCE = 64 << 10
_ENCRYPTED_AT_ONCE = 1 << 20
_LONGEST_URL = (64 << 10) - 1  # httptools parses no more.
_AUTHORITY = re.compile(rb"https?://([^/?#@]+)(?:[/?]|$)", re.IGNORECASE).match
_LINGER_BYTES, _LINGER_SECONDS = 4 << 20, 1


class _UrlTooLong(TooLarge):
    status = 414


class Connection(Stream):
    """Given to uvicorn as its `http` protocol, with `stall_seconds` filled in."""

    def __init__(
        self, config: Config, server_state: ServerState, stall_seconds: float, **_: Any
    ) -> None:
        super().__init__(stall_seconds)
        self._app, self._idle_seconds = config.loaded_app, config.timeout_keep_alive
        self._server: Any = server_state
        self._scheme = "https" if config.is_ssl else "http"
        self._keeps_alive = self._is_idle = True
        self._last_head: tuple[tuple[bytes, bytes], Head] | None = None
        """From one step to the next, only the URL changes."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._server.connections.add(self)
        self._server.tasks.add(task := self._loop.create_task(self._serve()))
        task.add_done_callback(self._server.tasks.discard)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._server.connections.discard(self)

    def eof_received(self) -> bool:
        """A caller may close its half once it has sent a request, and still wait for the reply."""
        self.has_sent_all = True
        self._wake()
        return self._scheme == "http"  # The event loop keeps no TLS connection half open.

    def _more(self, seconds: float) -> asyncio.Future[None]:
        if self.has_sent_all:
            raise ClientDisconnect
        return super()._more(seconds)

    def shutdown(self) -> None:
        """uvicorn asks for this connection's end, after any request that is under way."""
        self._keeps_alive = False
        if self._is_idle:
            self.transport.close()

    async def _serve(self) -> None:
        try:
            while self._keeps_alive:
                await self._answer(await self._next_request())
        except (ClientDisconnect, TimeoutError, GradwireError):
            pass
        except Exception:
            logging.getLogger("gradwire").exception("A connection failed.")
        finally:
            self.transport.close()
            if self.is_open:  # Closing waits for the peer to take the last reply.
                self._loop.call_later(self._idle_seconds, self.transport.abort)

    async def _next_request(self) -> Scope:
        self._is_idle = True
        try:
            text = b""
            while not text:
                if _END_OF_HEAD not in (start := await self.peek(self._idle_seconds)):
                    Head(bytes(start))  # What is not HTTP, such as TLS, may never have that end.
                text = (await self.read_until(_END_OF_HEAD)).lstrip(b"\r\n")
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
            "asgi": _ASGI,
            "http_version": head.version,
            "scheme": self._scheme,
            "method": head.method,
            "root_path": "",
            "path": path,
            "raw_path": raw_path,
            "query_string": url.query or b"",
            "headers": headers,
            BODY: RequestBody(self, head.length, head.awaits_go_ahead),
        }

    async def _answer(self, scope: Scope) -> None:
        self._body: RequestBody = scope[BODY]
        self._wants_body = scope["method"] != "HEAD"
        self._has_replied = self._has_received = False
        await self._app(scope, self._receive, self._send)
        self._keeps_alive &= self._has_replied
        if self._has_replied and self._body.can_skip and not self._body.is_done:
            self._is_idle = True
            await self._body.skip()

    async def _receive(self) -> Message:
        if self._has_received:
            await self.closed()
            return {"type": "http.disconnect"}
        count = await self._body.read(data := memoryview(bytearray(_RECEIVED_AT_ONCE)))
        self._has_received = self._body.is_done
        return {
            "type": "http.request",
            "body": bytes(data[:count]),
            "more_body": not self._has_received,
        }

    async def _send(self, message: Message) -> None:
        """The head waits for the start of the body, so that a small reply is one packet."""
        if "status" in message:
            self._head = self._head_of(message["status"], message["headers"])
            return
        head, self._head = self._head, b""
        body = message.get("body", b"") if self._wants_body else b""
        try:
            while self._scheme == "https" and len(body) > _ENCRYPTED_AT_ONCE:  # TLS makes a copy.
                await self.write(head, memoryview(body)[:_ENCRYPTED_AT_ONCE])
                head, body = b"", memoryview(body)[_ENCRYPTED_AT_ONCE:]
            await self.write(head, body)
        except TimeoutError:
            self.transport.abort()
            raise ClientDisconnect from None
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
        """Closing with bytes unread resets the connection, which can take the reply with it."""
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
