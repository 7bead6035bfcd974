"""A request's body, whether it has a length or comes in chunks."""

import re
import time

from gradwire.protocol import buffers
from gradwire.protocol.errors import Refused, UploadStalled
from gradwire_service.api.http.stream import Stream

_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(;[^\r\n]*)?\r\n").fullmatch
_SKIPPED_AT_ONCE = 64 << 10


class RequestBody:
    def __init__(self, stream: Stream, length: int | None, awaits_go_ahead: bool) -> None:
        self.length = length
        """None if it comes in chunks."""
        self.bytes_read = 0
        self.seconds = 0.0
        self.is_done = length == 0
        self.can_skip = not awaits_go_ahead or self.is_done
        """Whether the next request can be reached, by reading to the end of this one."""
        self.stream, self._awaits_go_ahead = stream, awaits_go_ahead
        self._left = length or 0

    async def read(self, into: memoryview) -> int:
        """Fills `into` unless the body ends first, and says how many bytes that was."""
        began, filled, self.can_skip = time.perf_counter(), 0, False
        try:
            if self._awaits_go_ahead:
                self._awaits_go_ahead = False
                await self.stream.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            while filled < len(into) and (self._left or await self._next_chunk()):
                await self.stream.fill(piece := into[filled : filled + self._left])
                filled += len(piece)
                self._left -= len(piece)
                self.bytes_read += len(piece)
        except TimeoutError:
            raise UploadStalled(
                "No more of the body came for max_stall_seconds, or for a tenth of that while "
                "other requests needed its memory. Send the request again.",
                limit="max_stall_seconds",
            ) from None
        except OverflowError:
            raise _broken_chunks() from None
        self.is_done |= self.bytes_read == self.length
        self.seconds += time.perf_counter() - began
        self.can_skip = True
        return filled

    async def skip(self) -> None:
        """A caller that is still sending may not look at its reply before it has finished."""
        scratch = buffers.empty(_SKIPPED_AT_ONCE).data
        while not self.is_done:
            await self.read(scratch)

    async def _next_chunk(self) -> bool:
        if self.is_done or self.length is not None:
            return False
        if self.bytes_read and await self.stream.read_until(b"\n") != b"\r\n":
            raise _broken_chunks()
        if not (size := _CHUNK_SIZE(await self.stream.read_until(b"\n"))):
            raise _broken_chunks()
        self._left = int(size[1], 16)
        while not (self._left or self.is_done):  # Any trailers end with an empty line.
            self.is_done = await self.stream.read_until(b"\r\n") == b"\r\n"
        return not self.is_done


def _broken_chunks() -> Refused:
    return Refused("The body is not in valid chunks, as Transfer-Encoding says it is.")
