"""What a session knows about the parameters that its caller holds."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.layout import Array
from gradwire.stepping.receivers import InPlace

_MOST_VIEWS = 16


class Holding(NamedTuple):
    """Decides whether an `update` must compare its arrays with the service's before it steps."""

    is_sure: bool
    """Whether the caller has been following the session, so that its arrays need no check."""
    checksum: int | None = None
    """Of the session's parameters at the caller's position, if they passed through the client."""
    views: tuple[int, ...] = ()
    """Checksums of other points that the caller was given, such as an average."""
    is_new: bool = False
    """Whether it has only attached, and so goes on from whichever parameters it reads."""

    def doubts(self, target: InPlace) -> bool:
        if self.is_sure:
            return bool(self.views) and checksum(target.values()) in self.views
        return self.checksum is None or checksum(target.values()) != self.checksum

    def with_view(self, values: Array) -> "Holding":
        if not self.is_sure:
            return self
        if len(self.views) == _MOST_VIEWS:
            return UNSURE
        return self._replace(views=(*self.views, checksum([values])))


SURE = Holding(is_sure=True)
UNSURE = Holding(is_sure=False)
ATTACHED = Holding(is_sure=False, is_new=True)


def given(pieces: Iterable[Array]) -> Holding:
    """The caller has these parameters, but may go on to update other arrays."""
    return Holding(is_sure=False, checksum=checksum(pieces))


def checksum(pieces: Iterable[Array]) -> int:
    """Of contiguous arrays, end to end."""
    total = 0
    for piece in pieces:
        total = zlib.crc32(as_bytes(piece), total)
    return total
