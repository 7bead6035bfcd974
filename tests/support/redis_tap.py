"""A relay in front of a test's Redis that calls the test around each command."""

import socket
import threading
from contextlib import nullcontext, suppress

import hiredis


class Tap:
    """`around(command)` is a context manager. Redis gets the command, and answers, within it.

    It may edit the command. If it raises `OSError`, the connection is cut there.
    """

    def __init__(self, server):
        self.around, self._port = lambda _: nullcontext(), server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            commands, replies = hiredis.Reader(), hiredis.Reader()
            while True:
                command, _ = _read(near, commands)
                if command[0] == b"SUBSCRIBE":  # From here on, Redis speaks unasked.
                    far.sendall(hiredis.pack_command(tuple(command)))
                    threading.Thread(target=_carry, args=(near, far), daemon=True).start()
                    return _carry(far, near)
                with self.around(command):
                    far.sendall(hiredis.pack_command(tuple(command)))
                    _, reply = _read(far, replies)
                near.sendall(reply)
        return None


def _read(source, reader):
    """The next value, and the bytes that came for it."""
    raw = bytearray()
    while (value := reader.gets()) is False:
        if not (data := source.recv(1 << 16)):
            raise ConnectionError
        reader.feed(data)
        raw += data
    return value, raw


def _carry(source, sink):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
