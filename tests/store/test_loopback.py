"""Connections within one host are not paced, whatever the system's congestion control."""

import socket
import sys

import pytest

from gradwire.protocol.loopback import skip_pacing
from gradwire_service.store.redis import redis_socket

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a socket choose")


def algorithm_of(connection):
    return connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")


@pytest.mark.parametrize("host", ["0.0.0.0", "192.0.2.1", "::", "example.com"])
def test_other_addresses_keep_the_systems_choice(host):
    with socket.socket() as connection:
        usual = algorithm_of(connection)
        skip_pacing(connection, host)
        assert algorithm_of(connection) == usual


@pytest.mark.anyio
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_both_ends_of_a_loopback_connection_use_reno(host):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        skip_pacing(listener, "127.0.0.1")
        near = await redis_socket._connect_tcp(host, listener.getsockname()[1])
        with near, listener.accept()[0] as far:
            assert algorithm_of(near) == algorithm_of(far) == b"reno"
