"""A TCP relay on loopback in front of a test's Redis, which can be slow, deaf or secretive."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    """All connections share `rate` bytes a second in each direction. `hidden` names INFO fields."""

    def __init__(self, server, rate=None, hidden=()):
        self.rate, self._hidden, self._port = rate, hidden, server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._deaf = [], set()
        self._turns = threading.Lock(), threading.Lock()
        self._free_at = [0.0, 0.0]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for each in [self._listener, *self._sockets]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def forget_connections(self):
        """Swallow all that comes on the present connections, as a firewall does with idle ones."""
        self._deaf = set(self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [near, far]
                for way, ends in enumerate([(near, far), (far, near)]):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(way, *ends), daemon=True).start()

    def _carry(self, way, source, sink):
        with suppress(OSError):
            while data := source.recv(16 << 10):
                for field in self._hidden:
                    data = data.replace(f"\n{field}:".encode(), f"\n{field.upper()}:".encode())
                if self.rate:
                    self._wait_for(way, len(data) / self.rate)
                if source not in self._deaf:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def _wait_for(self, way, seconds):
        with self._turns[way]:
            self._free_at[way] = until = max(self._free_at[way], time.monotonic()) + seconds
        time.sleep(max(0, until - time.monotonic()))
