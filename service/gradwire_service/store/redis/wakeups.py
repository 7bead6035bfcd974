"""Notifications of other processes' commits, and their mail, over one pub/sub connection."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress

from ..journal import SessionKey
from ..mail import EVERYONE, Mail
from ..stored import key_text, parse_key
from . import keys
from .client import RedisClient
from .topology import REDIS_PY_ERRORS

_HEARTBEAT_SECONDS = 1
_RECONNECT_SECONDS = 0.2
_MEETING_PLACE = keys.FORMAT
"""On a Cluster, all use this key's node, since a node counts only its own listeners.

Every process keeps reading that slot, and so soon learns if it has moved.
"""


class Wakeups(Mail):
    """Reconnects by itself, and then calls `on_wake(None)`, since it may have missed messages."""

    def __init__(self, client: RedisClient) -> None:
        super().__init__()
        self.channel = keys.channel(client.url.db)
        self._client = client
        self.address = secrets.token_hex(8)
        self._listening: asyncio.Task[None] | None = None

    def message(self, key: SessionKey) -> str:
        """What a script publishes to wake other processes. The sender ignores its own."""
        return f"{self.address} {key_text(key)}"

    async def send(self, address: str, message: bytes) -> bool:
        command = "PUBLISH", keys.mailbox(self._client.url.db, address), message
        return bool(await self._client.call(_MEETING_PLACE, command))

    async def start(self, on_wake: Callable[[SessionKey | None], None]) -> None:
        self._on_wake = on_wake
        await self._subscribe()
        self._listening = asyncio.create_task(self._keep_listening())

    async def stop(self) -> None:
        if self._listening:
            # redis-py swallows a cancellation that coincides with one of its own timeouts.
            while self._listening.cancel():
                await asyncio.wait([self._listening], timeout=_RECONNECT_SECONDS)
            await self._connection.disconnect(nowait=True)

    async def _keep_listening(self) -> None:
        while True:
            with suppress(*REDIS_PY_ERRORS):
                if not self._connection.is_connected:
                    await asyncio.wait([self._client.refresh()])
                    await self._subscribe()
                    self._wake(None)
                await self._listen()
            await self._connection.disconnect(nowait=True)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _subscribe(self) -> None:
        self._server = self._client.topology.address_of(_MEETING_PLACE)
        self._connection = self._client.url.connection_to(self._server)
        mailboxes = [keys.mailbox(self._client.url.db, to) for to in (self.address, EVERYONE)]
        try:
            await self._connection.send_command("SUBSCRIBE", self.channel, *mailboxes)
            await self._connection.read_response()
        except BaseException:
            await self._connection.disconnect(nowait=True)
            raise

    async def _listen(self) -> None:
        """Return once another server has taken its place. Raise if it does not answer a PING."""
        while self._server == self._client.topology.address_of(_MEETING_PLACE):
            message = await self._connection.read_response(timeout=_HEARTBEAT_SECONDS)
            if message is None:
                await self._connection.send_command("PING")
                message = await self._connection.read_response()
            if message[0] == b"message" and message[1] != self.channel.encode():
                asyncio.get_running_loop().call_soon(self.on_message, message[2])
            elif message[0] == b"message":
                sender, _, session = message[2].decode().partition(" ")
                if sender != self.address:
                    self._wake(parse_key(session))

    def _wake(self, key: SessionKey | None) -> None:
        """Not a direct call, so that an exception in `on_wake` cannot end the listening task."""
        asyncio.get_running_loop().call_soon(self._on_wake, key)
