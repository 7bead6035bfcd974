"""Loopback ports that stay a test's own, even while its server is down for a restart."""

import fcntl
import os
import random
import socket
import tempfile
from pathlib import Path

# Below the range that the kernel lends to outgoing connections, and so is port + 10000, which a
# Redis Cluster node also takes.
PORTS = range(10_240, 20_000)

_untried = random.SystemRandom().sample(PORTS, len(PORTS))
# Byte N of this file is locked, until its process ends, by whoever was given port N.
_claims = os.open(
    Path(tempfile.gettempdir(), f"gradwire-ports-{os.getuid()}.lock"), os.O_CREAT | os.O_RDWR, 0o600
)


def free_port() -> int:
    """Return a port that nothing listens on and that no running test process has been given."""
    while True:
        port = _untried.pop()
        try:
            fcntl.lockf(_claims, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            continue
        return port
