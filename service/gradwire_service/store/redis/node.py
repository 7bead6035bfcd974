"""The connections to one Redis server: one that small commands share, and a pool for chunks."""

import asyncio
from contextlib import suppress
from typing import Any

from hiredis import ReplyError

from .redis_socket import Command, RedisSocket
from .url import Address, RedisUrl
from .watchdog import Traffic

BULK_SOCKETS = 16
_CAP_BYTES_PER_SOCKET = 64 << 20
"""Each socket takes up to 2 MiB of Redis's memory for buffers, even past `maxmemory`."""


class Node:
    """Opens connections as they are needed.

    When one fails, the others are probably broken too, so `RedisClient` replaces the whole node.
    """

    def __init__(self, url: RedisUrl, address: Address) -> None:
        self._url, self._address = url, address
        self._shared: RedisSocket | None = None
        self._connecting = asyncio.Lock()
        self._pool_size, self._pool_slots = BULK_SOCKETS, asyncio.Semaphore(BULK_SOCKETS)
        self._idle: list[RedisSocket] = []
        self._sockets: set[RedisSocket] = set()
        self._failure: OSError | None = None
        self._traffic = Traffic(self._probe)
        self._probing: asyncio.Task[None] | None = None

    def resize_pool(self, cap: int) -> None:
        """Allow fewer connections to a server whose `maxmemory`, `cap`, is small. 0 is no cap."""
        count = max(2, min(cap // _CAP_BYTES_PER_SOCKET, BULK_SOCKETS)) if cap else BULK_SOCKETS
        if count != self._pool_size:
            self._pool_size, self._pool_slots = count, asyncio.Semaphore(count)
            self._close_surplus()

    async def call(self, command: Command, asking: bool) -> Any:
        """Commands of all sessions are pipelined, so that one fsync serves many."""
        if self._shared is None or self._shared.closed:
            async with self._connecting:
                if self._shared is None or self._shared.closed:
                    self._shared = await self._connect()
        return await self._shared.send(command, asking)

    async def transfer(self, command: Command, asking: bool, into: memoryview | None) -> Any:
        """A command that moves a chunk has a connection to itself, so nothing queues behind it."""
        async with self._pool_slots:
            socket = self._take_idle() or await self._connect()
            self._traffic.transfers += 1
            try:
                return await socket.transfer(command, asking, into)
            except asyncio.CancelledError:
                socket.close()  # The caller may now reuse memory that the socket still holds.
                raise
            finally:
                self._traffic.transfers -= 1
                self._idle.append(socket)
                self._close_surplus()

    def close(self, failure: OSError) -> None:
        """Fail every command in flight or in the queue, so that they do not time out one by one."""
        self._failure = failure
        for socket in self._sockets:
            socket.close(failure)

    def _probe(self) -> None:
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._ping())

    async def _ping(self) -> None:
        with suppress(OSError, ReplyError):  # Each waiting command reports its own failure.
            await self.call(("PING",), asking=False)

    def _close_surplus(self) -> None:
        """Redis keeps an idle connection's buffers for seconds, and they count towards its cap."""
        while self._idle and len(self._idle) + self._traffic.transfers > self._pool_size:
            self._idle.pop(0).close()

    def _take_idle(self) -> RedisSocket | None:
        while self._idle:
            if not (socket := self._idle.pop()).closed:
                return socket
        return None

    async def _connect(self) -> RedisSocket:
        if self._failure:
            raise self._failure
        socket = await RedisSocket.connect(self._url, self._address, self._traffic)
        if self._failure:
            socket.close()
            raise self._failure
        self._sockets = {socket, *(other for other in self._sockets if not other.closed)}
        return socket
