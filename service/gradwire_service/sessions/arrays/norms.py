"""A gradient's Euclidean norm, with the same bits however the gradient was cut into parts."""

import math
import sys

import numpy as np

from gradwire.protocol.layout import Array, Packed
from gradwire_service.optim import sum_of_squares

_BLOCK = 1 << 17


class Norm:
    """Summed block by block as the values arrive."""

    def __init__(
        self, packed: Packed, left_out: Array | None, clip_value: float | None = None
    ) -> None:
        """`left_out` marks the layout's tensors that do not count, if there are any."""
        selection, self._values = packed
        self._clip_value = clip_value
        self._counts_all = left_out is None
        spans = [(0, selection.size)]
        if left_out is not None:
            counted = np.concatenate([[False], ~left_out[selection.tensors], [False]])
            bounds = np.append(selection.starts, selection.size)
            spans = bounds[np.flatnonzero(np.diff(counted))].reshape(-1, 2).tolist()
        self._blocks = [
            (start, min(start + _BLOCK, stop))
            for first, stop in spans
            for start in range(first, stop, _BLOCK)
        ]
        self._summed = 0
        self._squares = 0.0

    def advance(self, arrived: int) -> None:
        for start, stop in self._blocks[self._summed :]:
            if stop > arrived:
                break
            self._squares += sum_of_squares(self._values, start, stop, self._clip_value)
            self._summed += 1

    def finish(self) -> float:
        """Infinity if, and only if, some value is not finite."""
        self.advance(len(self._values))
        in_range = math.isfinite(self._squares)
        if not (in_range and self._counts_all) and not np.isfinite(self._values).all():
            return math.inf
        return math.sqrt(self._squares) if in_range else self._without_overflow()

    def _without_overflow(self) -> float:
        bound, shrink = self._clip_value or math.inf, 2.0**-600
        blocks = (self._values[a:b].clip(-bound, bound) * shrink for a, b in self._blocks)
        squares = sum(sum_of_squares(block, 0, len(block)) for block in blocks)
        return min(math.sqrt(squares) / shrink, sys.float_info.max)


def clip_factor(norm: float, bound: float | None, itemsize: int) -> float:
    """As torch's, but rounded so that a caller's own sum of the squares gives the same factor."""
    if bound is None or norm + 1e-6 <= bound:
        return 1.0
    bits = 24 if itemsize == 4 else 42
    mantissa, exponent = math.frexp(bound / (norm + 1e-6))
    return math.ldexp(round(mantissa * 2**bits), exponent - bits)
