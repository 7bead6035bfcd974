"""Bounds on the parameters, and deltas that keep a caller's own sum inside them."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from gradwire.protocol.layout import Array


class Box(NamedTuple):
    """The least and greatest value of each parameter, in the parameters' dtype, or infinity."""

    low: Array
    high: Array

    @classmethod
    def endless(cls, size: int, dtype: DTypeLike) -> Self:
        """It takes no memory."""
        low, high = (np.broadcast_to(np.array(end, dtype), size) for end in (-np.inf, np.inf))
        return cls(low, high)

    def clip(self, point: Array) -> Array:
        clipped: Array = np.clip(point, self.low, self.high)
        return clipped

    def blocks(self, point: Array, gradient: Array) -> Array:
        """Marks each parameter that is on a bound, with the way downhill leading out."""
        blocked: Array = np.where(gradient > 0, point <= self.low, point >= self.high)
        return blocked

    def steepest(self, point: Array, gradient: Array) -> float:
        """The largest component of the gradient that no bound blocks. `gtol` is a limit on this."""
        return float(np.max(abs(gradient), initial=0, where=~self.blocks(point, gradient)))

    @np.errstate(over="ignore", invalid="ignore")
    def confine(self, point: Array, deltas: Array) -> None:
        """Shortens `deltas`, so that `point + deltas` is inside once that sum has been rounded.

        A parameter may end one rounding of its delta short of its bound. The next delta is small,
        and so lands on the bound itself.
        """
        for bound, is_past, inwards in (
            (self.low, np.less, np.inf),
            (self.high, np.greater, -np.inf),
        ):
            if len(past := np.flatnonzero(is_past(point + deltas, bound))):
                start, end = point[past], bound[past]
                gap = end - start
                shorter = np.nextafter(gap, gap.dtype.type(inwards))
                deltas[past] = np.where(is_past(start + gap, end), shorter, gap)

    @np.errstate(over="ignore", invalid="ignore")
    def deltas_to(self, target: Array, point: Array) -> Array:
        """What takes a caller from `point` as near to `target` as one addition can."""
        deltas: Array = self.clip(target).astype(point.dtype) - point
        self.confine(point, deltas)
        return deltas
