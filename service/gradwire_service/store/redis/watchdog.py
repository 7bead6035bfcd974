"""Tells a dead server or connection from a slow one. Only silence counts, never duration."""

import asyncio
import struct
import sys
from collections.abc import Callable
from contextlib import suppress

TICKS_TO_TIME_OUT = 5
_TICKS_WHEN_CROWDED = 60
_QUEUE_BYTES = 16 << 10
"""A send queue this long is a payload on its way, not a few commands that were just written."""


class Traffic:
    """What all the connections to one server have seen. They share one network path."""

    def __init__(self, probe: Callable[[], None]) -> None:
        self.probe = probe
        """Asks the server for a sign of life."""
        self.signs = 0
        """Rises whenever bytes move on any of the connections."""
        self.transfers = 0
        """The chunks on their way."""


class Watchdog:
    """A connection that awaits a reply times out once its server has been silent for the timeout.

    While chunks crowd the path and the server is heard on other connections, its reply may only be
    queued behind them, so it gets 12 times as long. Time is counted in ticks, so that a stall of
    this process is not taken for the server's.
    """

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._own_silence = self._server_silence = 0
        self._signs = self._unsent = 0
        self._was_crowded = False

    def hear(self) -> None:
        self._own_silence = 0
        self._traffic.signs += 1

    def tick(self, transport: asyncio.Transport, is_waiting: bool) -> bool:
        """Whether the connection has timed out."""
        if not is_waiting:
            self._own_silence = self._unsent = 0
            return False
        traffic, unsent = self._traffic, _unsent_bytes(transport)
        if self._unsent > max(unsent, _QUEUE_BYTES):
            self.hear()
        if not self._own_silence:
            self._server_silence, self._was_crowded = 0, False
        self._own_silence += 1
        self._server_silence = self._server_silence + 1 if traffic.signs == self._signs else 1
        self._signs, self._unsent = traffic.signs, unsent
        self._was_crowded |= traffic.transfers > 0
        if self._was_crowded and self._server_silence > 1:
            traffic.probe()
        patience = _TICKS_WHEN_CROWDED if self._was_crowded else TICKS_TO_TIME_OUT
        return self._server_silence > TICKS_TO_TIME_OUT or self._own_silence > patience


def _unsent_bytes(transport: asyncio.Transport) -> int:
    """Linux's own buffer, which can hold megabytes, is counted too."""
    unsent = transport.get_write_buffer_size()
    if sys.platform == "linux" and (socket := transport.get_extra_info("socket")):
        import fcntl
        import termios

        with suppress(OSError, ValueError):  # It has just been closed.
            queued = fcntl.ioctl(socket.fileno(), termios.TIOCOUTQ, bytes(4))
            unsent += struct.unpack("i", queued)[0]
    return unsent
