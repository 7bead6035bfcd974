"""Reads a socket straight into the caller's buffers, with a timeout on every wait."""

import asyncio
import socket
from contextlib import suppress
from typing import cast

import numpy as np
from starlette.requests import ClientDisconnect

from gradwire_service.api.body import STALLING_SHARE

INBOX_BYTES = 128 << 10
_READ_AHEAD = 16 << 10  # Small, because bytes read before `fill` asks for them must be copied.
_WRITE_BEHIND = 2 << 20


class Stream(asyncio.BufferedProtocol):
    """A wait raises `TimeoutError` after a silence, or `ClientDisconnect` if the peer is gone."""

    def __init__(self, stall_seconds: float, idle_seconds: float) -> None:
        self.is_open = True
        self.is_at_eof = False
        """Whether the peer has closed its half, which also happens when it dies."""
        self._loop = asyncio.get_running_loop()
        self._stall_seconds, self._idle_seconds = stall_seconds, idle_seconds
        self._watch_seconds = max(min(stall_seconds, idle_seconds) / 4, 0.01)
        self._inbox = bytearray()
        self._read_buffer = np.empty(_READ_AHEAD, np.uint8).data
        self._target: memoryview | None = None
        self._is_reading = True
        self._waiter: asyncio.Future[None] | None = None
        self._deadline = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.is_tls = transport.get_extra_info("sslcontext") is not None
        self.transport.set_write_buffer_limits(_WRITE_BEHIND, _WRITE_BEHIND)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self._watchdog.cancel()
        self._wake()

    def eof_received(self) -> bool:
        """Stay open: a caller may close its half after a request, and still wait for the reply."""
        self.is_at_eof = True
        self._wake()
        return not self.is_tls  # The event loop cannot keep a TLS connection half open.

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._target or self._read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self._target:
            self._target = self._target[nbytes:]
            if self._target:
                self._deadline = self._loop.time() + self._stall_seconds
                return
        else:
            self._inbox += self._read_buffer[:nbytes]
            if len(self._inbox) >= _READ_AHEAD and self._is_reading:
                self._is_reading = False
                self.transport.pause_reading()
        self._wake()

    def resume_writing(self) -> None:
        self._wake()

    async def peek(self, idle_seconds: float) -> bytearray:
        """Wait for at least one byte, and return the unread bytes without consuming them."""
        while not self._inbox:
            await self._more_data(idle_seconds)
        return self._inbox

    async def read_until(self, end: bytes) -> bytes:
        """Raises `OverflowError` if `end` does not come within `INBOX_BYTES`."""
        while (place := self._inbox.find(end)) < 0:
            if len(self._inbox) > INBOX_BYTES:
                raise OverflowError
            await self._more_data(self._stall_seconds)
        text = bytes(self._inbox[: place + len(end)])
        del self._inbox[: len(text)]
        return text

    async def fill(self, target: memoryview) -> None:
        held = min(len(target), len(self._inbox))
        target[:held] = memoryview(self._inbox)[:held]
        del self._inbox[:held]
        self._target = target[held:]
        try:
            while self._target:
                await self._more_data(self._stall_seconds)
        finally:
            self._target = None

    async def write(self, *pieces: bytes | memoryview) -> None:
        """Waits until little is unsent, since the memory limits do not count the send buffer."""
        if self.transport.is_closing():
            raise ClientDisconnect
        self.transport.writelines(pieces)
        if self.transport.get_write_buffer_size() > _WRITE_BEHIND:
            await self._drain_to(_WRITE_BEHIND)

    async def flush(self) -> None:
        """Wait until all is sent. An unsent view of an array keeps the whole array in memory."""
        if self.is_open and self.transport.get_write_buffer_size():
            self.transport.set_write_buffer_limits(1, 0)
            await self._drain_to(1)
            self.transport.set_write_buffer_limits(_WRITE_BEHIND, _WRITE_BEHIND)

    def is_stalling(self) -> bool:
        silence = self._stall_seconds - (self._deadline - self._loop.time())
        is_waiting = self._target and self._waiter and not self._waiter.done()
        return bool(is_waiting) and silence > STALLING_SHARE * self._stall_seconds

    def time_out(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(TimeoutError())

    def close_idle(self) -> None:
        """Close without waiting for the peer's TLS goodbye, which an idle peer never sends."""
        if self.transport.is_closing() or not self.is_open:
            return
        raw = self.transport.get_extra_info("socket")
        is_sent = not self.transport.get_write_buffer_size()
        self.transport.close()
        if self.is_tls and is_sent and raw:
            with suppress(OSError), raw.dup() as copy:  # uvloop's own has no shutdown().
                copy.shutdown(socket.SHUT_RD)  # Unlike abort(), this drops no unsent bytes.

    async def closed(self) -> None:
        while self.is_open:
            await self._next_event(float("inf"))

    async def _drain_to(self, nbytes: int) -> None:
        while (unsent := self.transport.get_write_buffer_size()) > nbytes:
            try:
                await self._next_event(self._stall_seconds)
            except TimeoutError:
                if self.transport.get_write_buffer_size() == unsent:
                    self.transport.abort()
                    raise ClientDisconnect from None

    def _more_data(self, seconds: float) -> asyncio.Future[None]:
        if self.is_at_eof:
            raise ClientDisconnect
        if not self._is_reading and self.is_open:
            self._is_reading = True
            self.transport.resume_reading()
        return self._next_event(seconds)

    def _next_event(self, seconds: float) -> asyncio.Future[None]:
        if not self.is_open:
            raise ClientDisconnect
        self._deadline = self._loop.time() + seconds
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _watch(self) -> None:
        """Poll the deadline on one timer, which costs less than setting a timer for each wait."""
        if self._loop.time() >= self._deadline:
            self.time_out()
        self._watchdog = self._loop.call_later(self._watch_seconds, self._watch)
