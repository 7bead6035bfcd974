"""Calls from one replica to another, as mail through the store.

A call is only a way to have work done where its arrays are. If it goes unanswered, the caller does
that work itself. So replicas need no list of one another, and any of them may die.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from msgspec import DecodeError, msgpack

from gradwire.protocol.errors import GradwireError
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.store import EVERYONE, Mail

Kind = Literal["call", "working", "answer", "notice"]
_read = msgpack.Decoder(tuple[Kind, str, str, bytes]).decode

_REPEAT_SECONDS, _MOST_UNHEARD = 0.25, 6
_SHUNNED_SECONDS = 5


@dataclass
class _Call:
    answer: asyncio.Future[bytes] = field(default_factory=asyncio.Future)
    unheard: int = 0
    """How often it has been sent since the last sign of life."""


class Exchange:
    """A call is repeated until it is answered, so serving one twice must do no harm."""

    def __init__(self, mail: Mail, serve: Callable[[bytes], Awaitable[bytes]]) -> None:
        self._mail, self._serve = mail, serve
        self.on_notice: Callable[[str, bytes], None] = lambda *_: None
        self._calls: dict[str, _Call] = {}
        self._serving: set[str] = set()
        self._silent_since: dict[str, float] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        mail.on_message = self._receive

    async def call(self, address: str, request: bytes) -> bytes | None:
        """The answer, or None if that replica gives no sign of life."""
        if time.monotonic() < self._silent_since.get(address, -_SHUNNED_SECONDS) + _SHUNNED_SECONDS:
            return None
        call = self._calls[name := unique_name()] = _Call()
        try:
            while call.unheard < _MOST_UNHEARD and await self._send(address, "call", name, request):
                call.unheard += 1
                if (await asyncio.wait([call.answer], timeout=_REPEAT_SECONDS))[0]:
                    return call.answer.result()
        finally:
            del self._calls[name]
        if call.unheard:  # Spare the next requests this wait.
            self._silent_since[address] = time.monotonic()
            asyncio.get_running_loop().call_later(
                _SHUNNED_SECONDS, self._silent_since.pop, address, None
            )
        return None

    async def notify_all(self, notice: bytes) -> None:
        await self._send(EVERYONE, "notice", "", notice)

    def stop(self) -> None:
        self._mail.on_message = lambda _: None
        for task in self._tasks:
            task.cancel()

    def _receive(self, message: bytes) -> None:
        try:
            kind, sender, name, body = _read(message)
        except DecodeError:  # It is from a later release.
            return
        self._silent_since.pop(sender, None)
        if kind == "notice" and sender != self._mail.address:
            self.on_notice(sender, body)
        elif kind == "call":
            is_new = name not in self._serving
            self._serving.add(name)
            self._tasks.add(task := asyncio.create_task(self._answer(sender, name, body, is_new)))
            task.add_done_callback(self._tasks.discard)
        elif (call := self._calls.get(name)) and not call.answer.done():
            call.unheard = 0
            if kind == "answer":
                call.answer.set_result(body)

    async def _answer(self, sender: str, name: str, request: bytes, is_new: bool) -> None:
        if not is_new:
            await self._send(sender, "working", name, b"")
            return
        try:
            await self._send(sender, "answer", name, await self._serve(request))
        finally:
            self._serving.discard(name)

    async def _send(self, address: str, kind: Kind, name: str, body: bytes) -> bool:
        message = msgpack.encode((kind, self._mail.address, name, body))
        with suppress(GradwireError):  # The nodes that hold the session may still be in reach.
            return await self._mail.send(address, message)
        return False
