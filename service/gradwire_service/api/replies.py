"""Replies: documents, problems, and bodies that are sent from where they lie."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gradwire.protocol import media
from gradwire.protocol.errors import PROBLEM_TYPE, GradwireError, Unauthorized, Unavailable
from gradwire_service.api.body import BODY
from gradwire_service.api.call import Call
from gradwire_service.sessions import HotSession, describe

Headers = list[tuple[bytes, bytes]]

_JOINED = 256 << 10


class Reply(Response):
    """A body in pieces, which are sent from where they lie."""

    background = None

    def __init__(
        self,
        status: int,
        kind: str | None = None,
        pieces: Sequence[bytes | memoryview] = (),
        headers: Headers | None = None,
        is_awaited: bool = True,
    ) -> None:
        self._is_awaited = is_awaited
        self.status_code, self.raw_headers, self._pieces = status, headers or [], pieces
        self.length = sum(map(len, pieces))
        if kind:
            self.raw_headers += (
                (b"content-type", kind.encode()),
                (b"content-length", b"%d" % self.length),
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, headers = self.status_code, self.raw_headers
        await send({"type": "http.response.start", "status": status, "headers": headers})
        left = self.length
        for body in self._pieces if len(self._pieces) == 1 else _joined(self._pieces):
            left -= len(body)
            await send({"type": "http.response.body", "body": body, "more_body": left > 0})
        if self.length > _JOINED and self._is_awaited:
            # Until the end is sent, the request must go on counting its memory.
            await scope[BODY].flush_reply()


class Streamed(Reply):
    """A body of known length, whose pieces are made while it is sent."""

    def __init__(
        self, kind: str, length: int, pieces: AsyncIterator[bytes | memoryview], headers: Headers
    ) -> None:
        headers += (b"content-type", kind.encode()), (b"content-length", b"%d" % length)
        super().__init__(200, headers=headers)
        self.length, self._stream = length, pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        left = self.length
        async for body in self._stream:
            left -= len(body)
            await send({"type": "http.response.body", "body": body, "more_body": left > 0})


def _joined(pieces: Sequence[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Join runs of small pieces, since each write is a system call. Yields at least once."""
    run: list[bytes | memoryview] = []
    room = _JOINED
    for piece in filter(len, pieces):
        if run and len(piece) > room:
            yield run[0] if len(run) == 1 else b"".join(run)
            run, room = [], _JOINED
        run.append(piece)
        room -= len(piece)
    yield run[0] if len(run) == 1 else b"".join(run)


def document(content: Any, status: int = 200) -> Reply:
    return Reply(status, media.JSON, [msgspec.json.encode(content)])


def problem(error: GradwireError) -> Reply:
    headers: Headers = []
    if isinstance(error, Unavailable):
        headers.append((b"retry-after", b"0" if "missing" in error.facts else b"1"))
    if isinstance(error, Unauthorized):
        headers.append((b"www-authenticate", b"Bearer"))
    if "allow" in error.facts:
        headers.append((b"allow", error.facts["allow"].encode()))
    return Reply(error.status, PROBLEM_TYPE, [msgspec.json.encode(error.to_problem())], headers)


async def description(
    call: Call, session: HotSession, shown: dict[str, Any], status: int = 200
) -> Reply:
    """A session's description is long if it has many tensors, and its reader may be slow."""
    reply = document({"id": session.key.id, **await describe.with_traffic(session, shown)}, status)
    call.hold_reply(reply.length, refusable=call.method == "GET")
    return reply
