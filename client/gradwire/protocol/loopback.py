"""TCP connections within one host, which have no congestion to control.

Where BBR is the system's default, it paces them with timers all the same, and a large body then
takes half as long again. Reno does not pace, and Linux lets any process choose it.
"""

import ipaddress
import socket
from contextlib import suppress


def skip_pacing(connection: socket.socket, host: str) -> None:
    """Does nothing unless `host` is a loopback address.

    Call it before the socket connects or accepts, since pacing stays on once it has begun.
    """
    with suppress(ValueError, OSError):
        if ipaddress.ip_address(host).is_loopback and hasattr(socket, "TCP_CONGESTION"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
