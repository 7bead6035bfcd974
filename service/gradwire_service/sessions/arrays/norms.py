"""A gradient's Euclidean norm, with the same bits however it was cut into parts or slices.

The squares are summed from each mark in the layout to the next. Those sums are added exactly.
"""

import math
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradwire.protocol.codecs import BLOCK
from gradwire.protocol.layout import Array, Indices, Layout, Packed, Selection
from gradwire.protocol.slices import Slice
from gradwire_service.optim import sum_of_squares, sums_of_squares

_FEWEST_MARKS, _USUAL_MARKS, _MOST_MARKS = 16, 48, 512
_BLOCKS_OF_A_CHEAP_SUM = 8  # Shorter sums cost more for each value. Longer ones make uneven slices.
_HUGE, _SHRINK = 2.0**900, 2.0**-600  # Squares past the first are taken of values times the second.


def marks_of(layout: Layout) -> Indices:
    """The offsets at which a session may be cut: even steps, and the ends of the tensors there."""
    if isinstance(layout, Slice):
        marks = marks_of(layout.whole)
        return marks[(layout.start <= marks) & (marks <= layout.stop)] - layout.start
    size = layout.size
    if (step := -(-size // _FEWEST_MARKS)) > BLOCK:
        blocks = min(size // (BLOCK * _USUAL_MARKS), _BLOCKS_OF_A_CHEAP_SUM)
        step = BLOCK * max(blocks, -(-size // (BLOCK * _MOST_MARKS)))
    even = np.arange(0, size, step or 1)
    tensors = layout.offsets.searchsorted(even, "right") - 1
    starts = layout.offsets[tensors]
    return np.unique(np.concatenate([[0, size], even, starts, starts + layout.sizes[tensors]]))


class Squares(NamedTuple):
    """A sum of squares, as terms that add up to it exactly."""

    plain: list[float]
    shrunk: list[float]
    is_finite: bool = True
    """Whether all the values were, even those that do not count."""


def norm_of(parts: Sequence[Squares]) -> float:
    """Infinity if, and only if, some value is not finite."""
    if not all(part.is_finite for part in parts):
        return math.inf
    plain = math.fsum(term for part in parts for term in part.plain)
    if not (shrunk := math.fsum(term for part in parts for term in part.shrunk)):
        return math.sqrt(plain)
    return min(math.sqrt(shrunk + plain * _SHRINK * _SHRINK) / _SHRINK, sys.float_info.max)


class Norms:
    """Takes norms over one layout."""

    def __init__(self, layout: Layout, left_out: Array | None) -> None:
        """`left_out` marks the layout's tensors that do not count, if there are any."""
        self._layout, self._left_out = layout, left_out

    def begin(self, packed: Packed, clip_value: float | None = None) -> "Norm":
        selection, values = packed
        spans = self._all_spans if selection.is_everything else self._spans(selection)
        return Norm(values, spans, self._left_out is None, clip_value)

    @cached_property
    def _marks(self) -> Indices:
        return marks_of(self._layout)

    @cached_property
    def _all_spans(self) -> Indices:
        return self._spans(self._layout.everything)

    def _spans(self, selection: Selection) -> Indices:
        bounds = selection.count_before(self._marks)
        if self._left_out is None:
            places = (bounds[1:] > bounds[:-1]).nonzero()[0]
        else:
            counted = np.concatenate([[False], ~self._left_out[selection.tensors], [False]])
            edges = np.append(selection.starts, selection.size)[np.flatnonzero(np.diff(counted))]
            bounds = np.union1d(bounds, edges)
            places = np.flatnonzero(edges.searchsorted(bounds[:-1], "right") % 2)
        spans = np.empty((len(places), 2), np.int64)
        spans[:, 0], spans[:, 1] = bounds.take(places), bounds[1:].take(places)
        return spans


class Norm:
    """Summed span by span as the values arrive."""

    def __init__(
        self, values: Array, spans: Indices, counts_all: bool, clip_value: float | None
    ) -> None:
        self._values, self._spans, self._clip_value = values, spans, clip_value
        self._counts_all = counts_all
        self._sums: list[float] = []

    def advance(self, arrived: int) -> None:
        self._sum_up_to(int(self._spans[:, 1].searchsorted(arrived, "right")))

    def finish(self) -> float:
        """Infinity if, and only if, some value is not finite."""
        self._sum_up_to(len(self._spans))
        if self._counts_all and sum(self._sums) < _HUGE / 2:  # Nearly always.
            return math.sqrt(math.fsum(self._sums))
        return norm_of([self.squares()])

    def squares(self) -> Squares:
        self._sum_up_to(len(self._spans))
        huge = [place for place, total in enumerate(self._sums) if not total < _HUGE]
        if (huge or not self._counts_all) and not np.isfinite(self._values).all():
            return Squares([], [], is_finite=False)
        bound = self._clip_value or math.inf
        spans = (self._values[a:b].clip(-bound, bound) * _SHRINK for a, b in self._spans[huge])
        shrunk = [sum_of_squares(span, 0, len(span)) for span in spans]
        return Squares(_compact([s for s in self._sums if s < _HUGE]), _compact(shrunk))

    def _sum_up_to(self, count: int) -> None:
        spans, done = self._spans, len(self._sums)
        if done < count:
            spans = spans[done:count] if done or count < len(spans) else spans
            self._sums += sums_of_squares(self._values, spans, self._clip_value)


def _compact(terms: list[float]) -> list[float]:
    """A few terms with exactly the same sum."""
    taken: list[float] = []
    while rest := math.fsum([*terms, *(-term for term in taken)]):
        taken.append(rest)
    return taken


def clip_factor(norm: float, bound: float | None, itemsize: int) -> float:
    """As torch's, but rounded so that a caller's own sum of the squares gives the same factor."""
    if bound is None or norm + 1e-6 <= bound:
        return 1.0
    bits = 24 if itemsize == 4 else 42
    mantissa, exponent = math.frexp(bound / (norm + 1e-6))
    return math.ldexp(round(mantissa * 2**bits), exponent - bits)
