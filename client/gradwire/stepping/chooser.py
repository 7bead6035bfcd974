"""Whether a step goes as one request or in parts, and how large the parts are."""

import math
from collections import deque
from typing import NamedTuple

from gradwire.protocol.codecs import BLOCK

_SMALLEST_IN_PARTS = 1 << 16
_LARGEST_PART = (1 << 20) - 4096  # The service stores this much as one chunk.
_SMALLEST_LIMIT = 1 << 12
_MOST_PARTS = 4096
# Smaller parts shorten the download of the last one, which overlaps with nothing. But each part
# costs the service about as long as a network takes to send this many bytes. The best part size is
# the geometric mean of this and the body's size.
_PART_COST = 1 << 15
# On a slow link, the same holds of a part's cost in time and the upload's. Its headers count too.
_PART_SECONDS, _SMALLEST_PART = 0.0005, 1 << 14
# A replica sends a part to all of a round's workers at once. If that fills its link for long, their
# uploads stall for want of acknowledgements. Parts that share a request cost little, so are small.
_STREAMED_PART_SECONDS = 0.003
_SLOW_PACE, _SLOW_SECONDS = 2e-8, 0.02  # Seconds a byte, which is 400 Mb/s, and seconds in all.

_FIRST_TRIAL, _RAREST_TRIAL, _TRIAL_STEPS = 8, 512, 2
_OBVIOUS_STEP = 1 / 32
_CROWD, _CROWD_PACE = 8, 1e-8  # Workers, and seconds a byte for all of them, which is 800 Mb/s.
_PACES_KEPT = 8
_SWITCH_BELOW = 0.93
"""The other way must take less than this share of the usual way's time to replace it."""


class Cut(NamedTuple):
    part_size: int
    """In values."""
    slow_rate: float | None
    """The bytes a second that uploads have lately reached, if the link is a slow one."""
    may_stream: bool = False
    """Whether several parts may share a request. A proxy might hold it back, or refuse its size."""


class PartsChooser:
    """Times steps, and sends them whole or in parts, whichever has been faster.

    It tries the other way for two steps now and then, and less often each time that it is no
    better.
    """

    def __init__(self, forced: bool | None, is_local: bool) -> None:
        self.smallest_choice = 0 if forced else _SMALLEST_LIMIT
        """A body of fewer bytes always goes as one request."""
        self.team_size = 1
        """How many workers send a gradient in the time of one step."""
        self._forced = forced
        self._is_local = is_local
        self._parts = not is_local
        self._refused_bytes = math.inf
        self._usual: deque[float] = deque(maxlen=_TRIAL_STEPS + 1)
        self._trial: list[float] = []
        self._paces: deque[float] = deque(maxlen=_PACES_KEPT)
        self._interval = _FIRST_TRIAL
        self._until_trial: float = _FIRST_TRIAL

    def in_parts(self, nbytes: int, overlaps: bool) -> bool:
        """Whether to send this body in parts.

        `overlaps` says that deltas could come down while the gradient goes up, which is how parts
        save time.
        """
        if self._forced is not None:
            return self._forced
        if nbytes >= self._refused_bytes:
            return True
        is_trial = self._until_trial == 0
        return overlaps and nbytes >= _SMALLEST_IN_PARTS and self._parts != is_trial

    def prefers_parts(self, nbytes: int) -> bool:
        """Whether parts are the usual way for such a body."""
        return (
            self._parts and nbytes >= _SMALLEST_IN_PARTS if self._forced is None else self._forced
        )

    def note_pace(self, nbytes: int, seconds: float) -> None:
        """Note how long an upload in parts took, without any wait for other workers."""
        if nbytes >= _SMALLEST_IN_PARTS and seconds:
            self._paces.append(seconds / nbytes)

    def record(
        self, in_parts: bool, nbytes: int, seconds: float, previews_held: bool = False
    ) -> None:
        """Note how long a step took, and whether its result had come down as previews."""
        if not _SMALLEST_IN_PARTS <= nbytes < self._refused_bytes:
            return
        if in_parts == self._parts:
            self._usual.append(seconds / nbytes)
            # A trial would very likely take twice as long, so put it off.
            is_obvious = (previews_held and self._is_slow(nbytes)) or self._is_service_busy()
            counts_as = _OBVIOUS_STEP if is_obvious else 1
            self._until_trial = max(self._until_trial - counts_as, 0)
        elif self._until_trial == 0:
            self._trial.append(seconds / nbytes)
            if len(self._trial) == _TRIAL_STEPS or self._has_lost():
                self._decide()

    def refused(self, nbytes: int) -> bool:
        """Note that a proxy found a body too large, and say whether smaller ones can be tried."""
        if self._forced is False or not _SMALLEST_LIMIT < nbytes < self._refused_bytes:
            return False
        self._refused_bytes = nbytes
        return True

    def cut(self, size: int, nbytes: int) -> Cut:
        """How to send a body that has `size` values in `nbytes` bytes in parts."""
        rate = nbytes / self._seconds(nbytes) if self._is_slow(nbytes) else None
        return Cut(min(self.part_size(size, nbytes), size), rate)

    def cut_slice(self, size: int, nbytes: int, overlaps: bool, is_direct: bool) -> Cut:
        """As `cut`, for a slice, which always goes in parts. One will do if more gain nothing."""
        gains = overlaps and nbytes >= _SMALLEST_IN_PARTS and not self._is_local
        if not (self._forced or gains or nbytes > min(_LARGEST_PART, self._refused_bytes / 2)):
            return Cut(size, None)
        part_size, rate, _ = self.cut(size, nbytes)
        if not is_direct or self._refused_bytes < math.inf:
            return Cut(part_size, rate)
        if rate:
            wanted = max(rate * _STREAMED_PART_SECONDS, _SMALLEST_PART) * size / nbytes / BLOCK
            # One block under a power of two, so that it fits that much with the store's header.
            blocks = max(2 ** round(math.log2(wanted)) - 1, math.ceil(size / _MOST_PARTS / BLOCK))
            part_size = min(part_size, BLOCK * blocks)
        return Cut(part_size, rate, may_stream=True)

    def part_size(self, size: int, nbytes: int) -> int:
        limit = min(_LARGEST_PART, self._refused_bytes / 2)
        count: float = max(round(math.sqrt(nbytes / _PART_COST)), 2)
        even = math.ceil(size / count / BLOCK)
        if self._is_slow(nbytes):
            count = min(math.sqrt(self._seconds(nbytes) / _PART_SECONDS), nbytes / _SMALLEST_PART)
            # A power of two, so that workers whose timings differ still cut at the same places.
            even = min(even, 2 ** max(round(math.log2(size / count / BLOCK)), 0))
        allowed = int(limit * size / nbytes / BLOCK)
        return BLOCK * max(min(even, allowed), math.ceil(size / _MOST_PARTS / BLOCK))

    def _seconds(self, nbytes: int) -> float:
        """The fastest that such a body has lately been, since waits and noise only add time."""
        return nbytes * min(self._paces, default=0.0)

    def _is_slow(self, nbytes: int) -> bool:
        """Whether the link takes so long that the cost of parts is lost beside it."""
        return self._seconds(nbytes) > max(_SLOW_PACE * nbytes, _SLOW_SECONDS)

    def _is_service_busy(self) -> bool:
        """Whether a local team waits for the service, not for a tunnel. Parts add to its work."""
        is_crowd = self._is_local and not self._parts and self.team_size >= _CROWD
        return is_crowd and min(self._usual) < _CROWD_PACE * self.team_size

    def _is_faster(self, pace: float) -> bool:
        """Compare with the fastest usual step, since noise only ever adds time."""
        return pace < _SWITCH_BELOW * min(self._usual)

    def _has_lost(self) -> bool:
        """On loopback parts must win each trial step. The last worker into a round wins by luck."""
        return self._is_local and not self._parts and not self._is_faster(max(self._trial))

    def _decide(self) -> None:
        if self._is_faster(min(self._trial)) and not self._has_lost():
            self._parts, self._interval = not self._parts, _FIRST_TRIAL
        else:
            self._interval = min(4 * self._interval, _RAREST_TRIAL)
        self._until_trial = self._interval
        self._trial.clear()


def in_whole_blocks(size: int) -> int:
    """`size` rounded up to a multiple of BLOCK, as the service requires of `part_size`."""
    return -(-size // BLOCK) * BLOCK
