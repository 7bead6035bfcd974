"""Tells a dead connection from a slow one: a command may take any time while bytes keep moving."""

import asyncio
import struct
import sys
from collections.abc import Callable
from contextlib import suppress

TICKS_TO_TIME_OUT = 5
_TICKS_WHEN_BUSY = 60
_QUEUE_BYTES = 16 << 10
"""A send queue this long is a payload on its way, not a few commands that were just written."""


class Traffic:
    """What all the connections to one server have seen. They share one network path."""

    def __init__(self, probe: Callable[[], None]) -> None:
        self.probe = probe
        """Sends the server a PING in the background."""
        self.activity = 0
        """Rises whenever bytes move on any of the connections."""
        self.transfers = 0
        """How many chunks are being sent or received."""


class Watchdog:
    """A connection that awaits a reply times out once its server has been silent for the timeout.

    While chunks are in transit and the server is active on other connections, the reply may just be
    queued behind them, so it gets 12 times as long. Time is counted in ticks of the event loop's
    timer, so that a stall of this process does not count as the server's silence.
    """

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._own_silence = self._server_silence = 0
        self._seen_activity = self._unsent = 0
        self._was_busy = False

    def note_activity(self) -> None:
        self._own_silence = 0
        self._traffic.activity += 1

    def tick(self, transport: asyncio.Transport, is_waiting: bool) -> bool:
        """Whether the connection has timed out."""
        if not is_waiting:
            self._own_silence = self._unsent = 0
            return False
        traffic, unsent = self._traffic, _unsent_bytes(transport)
        if self._unsent > max(unsent, _QUEUE_BYTES):
            self.note_activity()
        if not self._own_silence:
            self._server_silence, self._was_busy = 0, False
        self._own_silence += 1
        is_server_silent = traffic.activity == self._seen_activity
        self._server_silence = self._server_silence + 1 if is_server_silent else 1
        self._seen_activity, self._unsent = traffic.activity, unsent
        self._was_busy |= traffic.transfers > 0
        if self._was_busy and self._server_silence > 1:
            traffic.probe()
        patience = _TICKS_WHEN_BUSY if self._was_busy else TICKS_TO_TIME_OUT
        return self._server_silence > TICKS_TO_TIME_OUT or self._own_silence > patience


def _unsent_bytes(transport: asyncio.Transport) -> int:
    """The bytes in asyncio's send buffer and, on Linux, in the kernel's, which holds megabytes."""
    unsent = transport.get_write_buffer_size()
    if sys.platform == "linux" and (socket := transport.get_extra_info("socket")):
        import fcntl
        import termios

        with suppress(OSError, ValueError):  # It has just been closed.
            queued = fcntl.ioctl(socket.fileno(), termios.TIOCOUTQ, bytes(4))
            unsent += struct.unpack("i", queued)[0]
    return unsent
