"""A gradient's bytes sent up one TCP connection, then back down, with no work in between."""

import socket
import sys
from collections.abc import Iterable

from benchmarks.layouts import parameter_count
from benchmarks.timing import mean_ms
from benchmarks.two_hosts import Network, python_module
from tests.support.ports import free_port


def _without_delay(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection


def _fill(connection: socket.socket, buffer: bytearray) -> bool:
    return connection.recv_into(buffer, flags=socket.MSG_WAITALL) == len(buffer)


def _reflect(port: int, size: int) -> None:
    buffer = bytearray(size)
    with socket.create_server((Network.current().server_ip, port)) as listener:
        connection = _without_delay(listener.accept()[0])
    while _fill(connection, buffer):
        connection.sendall(buffer)


def _time_bytes(size: int, seconds: float) -> float:
    network, port, buffer = Network.current(), free_port(), bytearray(size)
    with (
        network.serving(python_module(__name__, port, size)),
        _without_delay(network.connect(port)) as connection,
    ):

        def up_and_down() -> None:
            connection.sendall(buffer)
            if not _fill(connection, buffer):
                raise ConnectionError("The reply was cut short.")

        return mean_ms(up_and_down, seconds)


def round_trip_ms(layouts: Iterable[str], seconds: float) -> dict[str, float]:
    return {layout: _time_bytes(4 * parameter_count(layout), seconds) for layout in layouts}


if __name__ == "__main__":
    _reflect(port=int(sys.argv[1]), size=int(sys.argv[2]))
