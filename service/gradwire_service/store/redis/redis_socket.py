"""One pipelined connection to Redis.

redis-py's asyncio client more than doubles the cost of a round trip, keeps concurrent commands on
separate connections, and copies each value that it reads several times. A step is little more than
one command, so commands and chunks use this class instead: hiredis on an asyncio transport.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from socket import IPPROTO_TCP, SOCK_STREAM, TCP_NODELAY
from socket import socket as Socket
from typing import Any, Self, cast

import hiredis

from gradwire.protocol.loopback import skip_pacing

from .url import Address, RedisUrl
from .watchdog import TICKS_TO_TIME_OUT, Traffic, Watchdog

Command = tuple[str | int | bytes | memoryview, ...]

_INBOX_BYTES = 64 << 10


class RedisSocket(asyncio.BufferedProtocol):
    """Sends commands without waiting, and gives each a future for its reply.

    Every future ends: with the reply, `hiredis.ReplyError`, or an `OSError` such as `TimeoutError`.
    After an `OSError` the socket stays closed.
    """

    def __init__(self, timeout: float, traffic: Traffic) -> None:
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._reader = hiredis.Reader(notEnoughData=...)
        self._inbox = memoryview(bytearray(_INBOX_BYTES))
        self._destination: memoryview | None = None
        self._unfilled: memoryview | None = None
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._tick_seconds = timeout / TICKS_TO_TIME_OUT
        self._watchdog = Watchdog(traffic)

    @classmethod
    async def connect(cls, url: RedisUrl, address: Address, traffic: Traffic) -> Self:
        loop, (host, port) = asyncio.get_running_loop(), address
        socket = cls(url.timeout, traffic)
        async with asyncio.timeout(url.timeout):
            if port:
                tls, tcp = url.ssl_context, await _connect_tcp(host, port)
                name = host if tls else None
                await loop.create_connection(
                    lambda: socket, sock=tcp, ssl=tls, server_hostname=name
                )
            else:
                await loop.create_unix_connection(lambda: socket, host)
        try:
            await socket._log_in(url)
        except BaseException:
            socket.close()
            raise
        return socket

    def send(self, command: Command, asking: bool = False) -> asyncio.Future[Any]:
        """`asking` sends ASKING first, as a Cluster requires after an ASK redirection."""
        reply = self._expect(asking)
        self._transport.write(hiredis.pack_command(command))  # type: ignore[arg-type]
        return reply

    def transfer(
        self, command: Command, asking: bool, into: memoryview | None
    ) -> asyncio.Future[Any]:
        """Like `send`, but with no copies, and only on a socket that awaits no other reply.

        The caller's buffers are in use until the reply or `close`. A value as long as `into` is
        usually read straight into it, and the reply is then its length.
        """
        reply = self._expect(asking)
        self._destination = into
        self._transport.writelines(_frames(command))
        return reply

    def close(self, error: OSError | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        self._destination = self._unfilled = None
        self._timer.cancel()
        self._transport.abort()
        while self._replies:
            if not (reply := self._replies.popleft()).cancelled():
                reply.set_exception(error or ConnectionError("the connection was closed"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = self._loop.call_later(self._tick_seconds, self._watch)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(exc if isinstance(exc, OSError) else None)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled or self._inbox

    def buffer_updated(self, nbytes: int) -> None:
        self._watchdog.note_activity()
        if self._unfilled:
            self._unfilled = self._unfilled[nbytes:] or None
            return
        data = self._inbox[:nbytes]
        if self._destination is not None:
            data, self._destination = self._read_in_place(data, self._destination), None
        self._reader.feed(data)  # type: ignore[arg-type]
        while self._replies and (value := self._reader.gets()) is not ...:
            reply = self._replies.popleft()
            if reply.cancelled():
                continue
            if isinstance(value, hiredis.ReplyError):
                reply.set_exception(value)
            else:
                reply.set_result(value)

    def _read_in_place(self, data: memoryview, into: memoryview) -> memoryview:
        """Send the value of a "$size" reply to `into`. The parser gets ":size" in its place."""
        header = b"$%d\r\n" % len(into)
        if data[: len(header)] != header:
            return data
        value = data[len(header) : len(header) + len(into)]
        into[: len(value)] = value
        self._unfilled = into[len(value) :] or None
        return memoryview(b":%d" % len(into) + data[len(header) + len(value) :])

    async def _log_in(self, url: RedisUrl) -> None:
        username, password = url.options.get("username"), url.options.get("password")
        if username or password:
            await self.send(("AUTH", username or "default", password or ""))
        if url.db:
            await self.send(("SELECT", url.db))

    def _expect(self, asking: bool) -> asyncio.Future[Any]:
        if self._transport.is_closing():
            self.close()
            raise ConnectionError("the connection was closed")
        if asking:
            self.send(("ASKING",)).cancel()
        reply = self._loop.create_future()
        self._replies.append(reply)
        return reply

    def _watch(self) -> None:
        self._timer = self._loop.call_later(self._tick_seconds, self._watch)
        if self._watchdog.tick(self._transport, bool(self._replies)):
            self.close(TimeoutError())


async def _connect_tcp(host: str, port: int) -> Socket:
    """Tries the host's addresses in turn. asyncio would too, but sets no options beforehand."""
    loop, failure = asyncio.get_running_loop(), OSError(f"{host} has no address")
    for family, kind, protocol, _, address in await loop.getaddrinfo(host, port, type=SOCK_STREAM):
        try:
            with ExitStack() as unless_connected:
                tcp = unless_connected.enter_context(Socket(family, kind, protocol))
                tcp.setblocking(False)
                tcp.setsockopt(IPPROTO_TCP, TCP_NODELAY, True)
                skip_pacing(tcp, str(address[0]))
                await loop.sock_connect(tcp, address)
                unless_connected.pop_all()
                return tcp
        except OSError as error:
            failure = error
    raise failure


def _frames(command: Command) -> Iterator[bytes | memoryview]:
    text = b"*%d\r\n" % len(command)
    for argument in command:
        if isinstance(argument, memoryview):
            yield text + b"$%d\r\n" % argument.nbytes
            yield argument.cast("B")
            text = b"\r\n"
        else:
            data = argument if isinstance(argument, bytes) else str(argument).encode()
            text += b"$%d\r\n%b\r\n" % (len(data), data)
    yield text
