"""Lets one thread end the waits of others, by shutting down the sockets that they wait on."""

import socket
from contextlib import suppress
from typing import Protocol


class _Socket(Protocol):
    def fileno(self) -> int:
        """Negative once it is closed."""


class OpenSockets:
    """The sockets to one replica, whether blocking, asyncio's or wrapped in TLS."""

    def __init__(self) -> None:
        self._sockets: set[_Socket] = set()

    def add(self, new: _Socket) -> None:
        self._sockets -= {each for each in self._sockets.copy() if each.fileno() < 0}
        self._sockets.add(new)

    def shut_down(self) -> None:
        """Each owner then finds its connection broken, and closes it."""
        for each in self._sockets.copy():
            # A duplicate leaves the owner's TLS state alone, which only its thread may touch.
            with (
                suppress(OSError),
                socket.fromfd(each.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)
