"""Keeps the uploads of a step's slices abreast.

Left alone, TCP lets some finish long before others. But a part of a round's deltas needs that part
from every worker, and the last upload alone cannot fill the caller's link.
"""

from collections.abc import Sequence

from gradwire.stepping.bodies import RawBody
from gradwire.transport.messages import Batches

_LEAD = 0.02  # The share of a slice by which it may be ahead of the last.


class Abreast:
    def __init__(self, body: RawBody, spans: Sequence[tuple[int, int]], stride: int) -> None:
        """`spans` are the slices'. Each is written `stride` values at a time."""
        self._body, self._spans, self._stride = body, spans, stride
        self._shares_left = [float(stop > start) for start, stop in spans]
        self._lead = max(_LEAD, 1.1 * stride / max(stop - start for start, stop in spans))

    def batches(self, shard: int, start: int, stop: int) -> Batches:
        """The body for some of a slice's values, which notes how far it has been written."""
        begin, end = self._spans[shard]
        for first in range(start, stop, self._stride):
            last = min(first + self._stride, stop)
            self._shares_left[shard] = max(0, end - last) / (end - begin)
            yield from self._body.batches(first, last)

    def turns(self) -> list[bool]:
        """Whether each slice may be written now."""
        least = max(self._shares_left) - self._lead
        return [left >= least for left in self._shares_left]
