"""What the application needs from a server to read a request's body."""

import time
from abc import ABC, abstractmethod

from gradwire.protocol import buffers
from gradwire.protocol.errors import UploadStalled

BODY = "gradwire.body"
"""The key of the ASGI scope that holds the `RequestBody`. The routes never call `receive`."""
ASGI_VERSION = {"version": "3.0", "spec_version": "2.4"}
"""From 2.4, `send` raises after a disconnect, so Starlette does not call `receive` either."""
STALLING_SHARE = 0.1
_SKIPPED_AT_ONCE = 64 << 10


class RequestBody(ABC):
    """A body that is read into the caller's buffers. No read waits past `max_stall_seconds`."""

    def __init__(self, length: int | None) -> None:
        self.length = length
        """None if the request does not state it."""
        self.bytes_read = 0
        self.seconds = 0.0
        self.is_done = length == 0
        self.can_skip = True
        """False if the rest of the body may never come, as after a failed read."""

    async def read(self, into: memoryview) -> int:
        """Fill `into`, unless the body ends first. Return the number of bytes read."""
        began, before, self.can_skip = time.perf_counter(), self.bytes_read, False
        try:
            await self._fill(into)
        except TimeoutError:
            raise UploadStalled(
                "No more of the body came for max_stall_seconds, or for a tenth of that while "
                "other requests needed its memory. Send the request again.",
                limit="max_stall_seconds",
            ) from None
        self.is_done |= self.bytes_read == self.length
        self.seconds += time.perf_counter() - began
        self.can_skip = True
        return self.bytes_read - before

    async def skip(self) -> None:
        """Discard the rest. Some callers do not read the reply until they have sent it all."""
        while self.can_skip and not self.is_done:
            await self.read(buffers.empty(_SKIPPED_AT_ONCE).data)

    @abstractmethod
    async def _fill(self, into: memoryview) -> None:
        """Update `bytes_read` and `is_done`. May raise `TimeoutError` or `ClientDisconnect`."""

    @abstractmethod
    def is_connected(self) -> bool:
        """False once the caller has hung up. Valid after the whole body is read."""

    @abstractmethod
    def is_stalling(self) -> bool:
        """Whether a read has had no data for `STALLING_SHARE` of `max_stall_seconds`."""

    @abstractmethod
    def time_out(self) -> None:
        """Fail the read that `is_stalling` reported."""

    @abstractmethod
    async def flush_reply(self) -> None:
        """Wait until the server holds no view of the reply's arrays."""
