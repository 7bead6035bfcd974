"""What the client knows about whether the caller's arrays hold the session's parameters."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.layout import Array
from gradwire.stepping.receivers import InPlace

_MOST_VIEWS = 16


class HeldParams(NamedTuple):
    """Decides whether `update` must compare the caller's arrays with the service's before a step.

    The comparison downloads every parameter, so a checksum stands in for it where possible.
    """

    is_trusted: bool
    """Whether the caller's arrays have had every update, so that they need no check."""
    checksum: int | None = None
    """The checksum of the session's parameters, if the client has seen them at this position."""
    views: tuple[int, ...] = ()
    """Checksums of views that the caller has fetched, such as an average, and must not train."""
    is_new: bool = False
    """Whether the caller has only just attached, so that reading parameters sets its position."""

    def needs_check(self, target: InPlace) -> bool:
        """Whether `target` may hold other values than the session's parameters."""
        if self.is_trusted:
            return bool(self.views) and checksum(target.values()) in self.views
        return self.checksum is None or checksum(target.values()) != self.checksum

    def with_view(self, values: Array) -> "HeldParams":
        """Remember that the caller was given these values as a view."""
        if not self.is_trusted:
            return self
        if len(self.views) == _MOST_VIEWS:
            return UNCHECKED
        return self._replace(views=(*self.views, checksum([values])))


TRUSTED = HeldParams(is_trusted=True)
UNCHECKED = HeldParams(is_trusted=False)
ATTACHED = HeldParams(is_trusted=False, is_new=True)


def handed_over(pieces: Iterable[Array]) -> HeldParams:
    """The caller was given these parameters, but may pass other arrays to `update`."""
    return HeldParams(is_trusted=False, checksum=checksum(pieces))


def checksum(pieces: Iterable[Array]) -> int:
    """The CRC-32 of contiguous arrays, end to end."""
    total = 0
    for piece in pieces:
        total = zlib.crc32(as_bytes(piece), total)
    return total
