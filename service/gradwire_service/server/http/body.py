"""A request's body, whether it has a length or comes in chunks."""

import re

from gradwire.protocol.errors import Refused
from gradwire_service.api.body import RequestBody
from gradwire_service.server.http.stream import Stream

_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(;[^\r\n]*)?\r\n").fullmatch


class SocketBody(RequestBody):
    """Reads from the socket into the caller's buffer, and never past the end of the request."""

    def __init__(self, stream: Stream, length: int | None, expects_continue: bool) -> None:
        super().__init__(length)
        self.can_skip = not expects_continue or self.is_done
        self._stream, self._expects_continue = stream, expects_continue
        self._left = length or 0

    def is_connected(self) -> bool:
        return self._stream.is_open and not self._stream.is_at_eof

    def is_stalling(self) -> bool:
        return self._stream.is_stalling()

    def time_out(self) -> None:
        self._stream.time_out()

    async def flush_reply(self) -> None:
        await self._stream.flush()

    async def _fill(self, into: memoryview) -> None:
        if self._expects_continue:
            self._expects_continue = False
            await self._stream.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            while into and (self._left or await self._next_chunk()):
                await self._stream.fill(piece := into[: self._left])
                into = into[len(piece) :]
                self._left -= len(piece)
                self.bytes_read += len(piece)
        except OverflowError:
            raise _broken_chunks() from None

    async def _next_chunk(self) -> bool:
        if self.is_done or self.length is not None:
            return False
        if self.bytes_read and await self._stream.read_until(b"\n") != b"\r\n":
            raise _broken_chunks()
        if not (size := _CHUNK_SIZE(await self._stream.read_until(b"\n"))):
            raise _broken_chunks()
        self._left = int(size[1], 16)
        while not (self._left or self.is_done):  # Any trailers end with an empty line.
            self.is_done = await self._stream.read_until(b"\r\n") == b"\r\n"
        return not self.is_done


def _broken_chunks() -> Refused:
    return Refused("The body is not in valid chunks, as Transfer-Encoding says it is.")
