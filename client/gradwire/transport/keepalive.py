"""TCP keepalive, for connections that are silent while a worker waits for its round.

The probes keep NAT gateways from forgetting the connection, and find a dead host in 90 seconds.
"""

import socket

# macOS calls the first one TCP_KEEPALIVE.
_TIMING = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


def keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in _TIMING.keys() & vars(socket).keys():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _TIMING[name])
