"""Stands in for `gradwire`: the same service, with redis.asyncio in place of its Redis socket.

python -m benchmarks.plumbing.redis_py serve --port PORT --redis URL
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from hiredis import ReplyError
from redis.asyncio import Connection
from redis.exceptions import NoScriptError, ResponseError

from gradwire_service.cli import main
from gradwire_service.store.redis import client
from gradwire_service.store.redis.redis_socket import Command
from gradwire_service.store.redis.url import Address, RedisUrl

_READ_BYTES = 1 << 20


class RedisPyNode:
    """A `Node` on redis.asyncio's fastest public path, for a server that does not fail.

    It uses bare connections with no timeouts, and so skips the client's pool, locks and retries.
    """

    def __init__(self, url: RedisUrl, address: Address) -> None:
        self._address = address
        self._idle: list[Connection] = []

    async def call(self, command: Command, asking: bool, into: memoryview | None = None) -> Any:
        """The library cannot read `into` a buffer, so the journal copies the reply there."""
        connection = self._idle.pop() if self._idle else self._connection()
        try:
            await connection.send_command(*command, check_health=False)
            return await connection.read_response()
        except NoScriptError:
            raise ReplyError("NOSCRIPT") from None
        except ResponseError as error:
            raise ReplyError(str(error)) from None
        finally:
            self._idle.append(connection)

    transfer = call

    def resize_pool(self, cap: int) -> None:
        pass

    def close(self, failure: OSError) -> None:
        self._idle.clear()

    def _connection(self) -> Connection:
        host, port = self._address
        return Connection(
            host=host, port=port, protocol=2, socket_timeout=None, socket_read_size=_READ_BYTES
        )


def in_place_of_our_socket() -> AbstractContextManager[object]:
    """A journal that is opened inside this block uses redis.asyncio from then on."""
    return patch.object(client, "Node", RedisPyNode)


if __name__ == "__main__":
    with in_place_of_our_socket():
        main()
