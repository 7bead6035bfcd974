"""Adapts a plain ASGI server, which has only `receive` and `send`, to what the routes expect."""

import asyncio
import time
from contextlib import suppress
from urllib.parse import quote

from starlette.requests import ClientDisconnect, empty_receive
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradwire.protocol.errors import UploadStalled
from gradwire_service.api.body import ASGI_VERSION, BODY, STALLING_SHARE, RequestBody

_SENT_AT_ONCE = 256 << 10


class PlainRequest(RequestBody):
    """One request on such a server. It copies both bodies, but only a small piece at a time."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, stall_seconds: float) -> None:
        self._scope = _normalized(scope)
        headers = dict(self._scope["headers"])
        length = b"" if b"transfer-encoding" in headers else headers.get(b"content-length", b"")
        super().__init__(int(length) if length.isdigit() else None)
        self._receive, self._send, self._stall_seconds = receive, send, stall_seconds
        self._unread, self._has_more = memoryview(b""), True
        self._waiting_since: float | None = None
        self._disconnect: asyncio.Task[None] | None = None
        self._has_replied = False

    async def answer(self, app: ASGIApp) -> None:
        try:
            await app({**self._scope, BODY: self}, empty_receive, self._send_reply)
            if self._has_replied:
                with suppress(ClientDisconnect):
                    await self._end_reply()
        finally:
            if self._disconnect:
                self._disconnect.cancel()

    def is_connected(self) -> bool:
        return not (self._disconnect and self._disconnect.done())

    def is_stalling(self) -> bool:
        since = self._waiting_since
        return since is not None and time.monotonic() - since > STALLING_SHARE * self._stall_seconds

    def time_out(self) -> None:
        self._waiting_since = None
        if not self._timeout.expired():
            self._timeout.reschedule(0)

    async def flush_reply(self) -> None:
        """The server was given only copies."""

    async def _fill(self, into: memoryview) -> None:
        while into and not self.is_done:
            if not self._unread:
                await self._receive_more()
            count = min(len(into), len(self._unread))
            into[:count] = self._unread[:count]
            into, self._unread = into[count:], self._unread[count:]
            self.bytes_read += count
            self.is_done = self.bytes_read == self.length or not (self._unread or self._has_more)
        if self.is_done and not self._disconnect:
            self._disconnect = asyncio.create_task(self._wait_for_disconnect())

    async def _receive_more(self) -> None:
        self._waiting_since = time.monotonic()
        try:
            async with asyncio.timeout(self._stall_seconds) as self._timeout:
                message = await self._receive()
            if self._waiting_since is None:  # The data came just after `time_out`.
                raise TimeoutError
        finally:
            self._waiting_since = None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        self._unread = memoryview(message.get("body", b""))
        self._has_more = message.get("more_body", False)

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _send_reply(self, message: Message) -> None:
        if "status" in message:
            await self._send_in_time(message)
            return
        body = memoryview(b"" if self._scope["method"] == "HEAD" else message.get("body", b""))
        for start in range(0, len(body), _SENT_AT_ONCE):
            piece = bytes(body[start : start + _SENT_AT_ONCE])
            await self._send_in_time({**message, "body": piece, "more_body": True})
        self._has_replied = not message.get("more_body")

    async def _end_reply(self) -> None:
        """Read the whole request first, or the server may reset the connection and lose a reply."""
        with suppress(UploadStalled):
            await self.skip()
        await self._send_in_time({"type": "http.response.body", "body": b"", "more_body": False})

    async def _send_in_time(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._stall_seconds):
                await self._send(message)
        except OSError:  # The timeout, or the server's report of a closed connection.
            raise ClientDisconnect from None


def _normalized(scope: Scope) -> Scope:
    """A scope with the optional keys filled in, and without a host application's prefix or keys."""
    path, root = scope["path"], scope.get("root_path", "").rstrip("/")
    return {
        "type": "http",
        "asgi": ASGI_VERSION,
        "http_version": scope["http_version"],
        "method": scope["method"],
        "path": path.removeprefix(root) if path.startswith(f"{root}/") else path,
        "raw_path": scope.get("raw_path") or quote(path).encode(),
        "query_string": scope["query_string"],
        "headers": [(name.lower(), value) for name, value in scope["headers"]],
        "server": scope.get("server"),
    }
