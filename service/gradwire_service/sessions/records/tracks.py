"""The numbers of one series of a history: exact points, after any older stretches of them."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from gradwire_service.sessions.records.base import NotFinite
from gradwire_service.sessions.records.history import UPDATES, Point

Table = NDArray[np.float64]
"""One row for each field, and one column for each point or stretch."""

OF_UPDATES = ("loss", "lr", "grad_norm", "update_norm", "staleness")
KINDS: tuple[NotFinite | None, ...] = (None, *get_args(NotFinite))

# A point's fields. Its quantities follow, NaN where there is no finite value. If the first of them
# was sent and was not finite, KIND is its place in `KINDS`.
STEP, UPDATES_SO_FAR, TIME, KIND, VALUES = range(5)
# A stretch's fields. One of its points follows, and then for its quantities: how many values are
# finite, their means, the least and the greatest.
FIRST, LAST, LAST_UPDATES, BEGAN, ENDED, COUNT, NOT_FINITE, POINT = range(8)

_FOLDED_AT_ONCE = 4096  # As stretches, points take four times the memory.


class Stretches(NamedTuple):
    """The parts of a table of stretches, as views."""

    extent: Table
    point: Table
    finite: Table
    mean: Table
    least: Table
    greatest: Table

    @classmethod
    def of(cls, table: Table) -> "Stretches":
        quantities = (len(table) - POINT - VALUES) // 5
        return cls(*np.split(table, [POINT, *range(POINT + VALUES, len(table), quantities)[1:]]))


class Track(NamedTuple):
    """A series in the order in which it was recorded. Its tables never change."""

    folded: Table
    exact: Table

    @classmethod
    def of(cls, series: str, points: Sequence[Point] = ()) -> "Track":
        names = OF_UPDATES if series == UPDATES else ("metric",)
        numbers = attrgetter("step", "updates", "time", "step", *names)
        exact = np.array(list(map(numbers, points)), float).reshape(-1, VALUES + len(names)).T
        exact[KIND] = [KINDS.index(point.not_finite) for point in points]
        exact[np.isinf(exact)] = np.nan  # A norm that overflowed, which the journal holds as null.
        return cls(np.empty((POINT + VALUES + 5 * len(names), 0)), exact)

    @classmethod
    def joined(cls, tracks: Sequence["Track"]) -> "Track":
        return cls(*(np.concatenate(tables, axis=1) for tables in zip(*tracks, strict=True)))

    @property
    def size(self) -> int:
        return int(self.folded.shape[1] + self.exact.shape[1])

    def extents(self) -> Table:
        """The fields up to `POINT`, with each exact point as a stretch of one."""
        return np.concatenate([self.folded[:POINT], _extents_of(self.exact)], axis=1)

    def part(self, start: int, stop: int | None = None) -> "Track":
        """Places count through the stretches, and then through the exact points."""
        count, stop = self.folded.shape[1], self.size if stop is None else stop
        exact = self.exact[:, max(start - count, 0) : max(stop - count, 0)]
        return Track(self.folded[:, start:stop], exact)

    def up_to_last(self, is_wanted: NDArray[np.bool_]) -> "Track":
        """Without the places after the last that is wanted."""
        return self.part(0, int(np.flatnonzero(is_wanted).max(initial=-1)) + 1)

    def within(self, first: int, last: int) -> "Track":
        folded, exact = self
        overlaps = (folded[LAST] >= first) & (folded[FIRST] <= last)
        is_inside = (exact[STEP] >= first) & (exact[STEP] <= last)
        return Track(folded[:, overlaps], exact if is_inside.all() else exact[:, is_inside])

    def not_after(self, step: int) -> "Track":
        """With later steps counted as this one."""
        folded, exact = self.folded.copy(), self.exact.copy()
        for steps in (folded[FIRST], folded[LAST], folded[POINT + STEP], exact[STEP]):
            np.minimum(steps, step, out=steps)
        return Track(folded, exact)

    def folded_to(self, most: int, keep_exact: int = 0) -> "Track":
        """All but the last `keep_exact` points, as at most so many stretches.

        A stretch covers a power of two of points. So its ends stay put while the run grows, and
        folding in several goes gives the same stretches as folding at once.
        """
        split = max(self.exact.shape[1] - keep_exact, 0)
        done = int(self.folded[COUNT].sum())
        width = 1 << (max(done + split - 1, 0) // most).bit_length()
        parts = [self.folded]
        for start in range(0, split, _FOLDED_AT_ONCE):
            points = self.exact[:, start : min(start + _FOLDED_AT_ONCE, split)]
            parts.append(_folded(_as_stretches(points), width, done + start))
        return Track(_folded(np.concatenate(parts, axis=1), width, 0), self.exact[:, split:])


def was_sent(points: Table) -> NDArray[np.bool_]:
    """Which of them have their first quantity, finite or not."""
    return np.asarray((points[KIND] > 0) | ~np.isnan(points[VALUES]))


def _extents_of(points: Table) -> Table:
    steps, times = points[STEP], points[TIME]
    counts = np.ones_like(steps), points[KIND] > 0
    return np.stack([steps, steps, points[UPDATES_SO_FAR], times, times, *counts])


def _as_stretches(points: Table) -> Table:
    values = points[VALUES:]
    return np.concatenate([_extents_of(points), points, ~np.isnan(values), values, values, values])


def _folded(table: Table, width: int, before: int) -> Table:
    """Merge the stretches that begin within the same `width` points. So many came `before` all."""
    old, size = Stretches.of(table), table.shape[1]
    firsts = before + np.cumsum(table[COUNT]) - table[COUNT]
    if len(starts := np.flatnonzero(np.diff(firsts // float(width), prepend=-1))) == size:
        return table
    new = Stretches.of(merged := np.empty((len(table), len(starts))))
    for fields, combine in (
        ([FIRST, BEGAN], np.minimum),
        ([LAST, ENDED], np.maximum),
        ([COUNT, NOT_FINITE], np.add),
    ):
        new.extent[fields] = combine.reduceat(old.extent[fields], starts, axis=1)
    lengths = np.diff(starts, append=size)
    new.extent[LAST_UPDATES] = old.extent[LAST_UPDATES, starts + lengths - 1]
    # The last point that has a loss stands for the stretch, since a loss may be sent only at times.
    ranks = np.arange(size) + size * was_sent(old.point)
    new.point[:] = old.point[:, np.maximum.reduceat(ranks, starts) % size]
    new.finite[:] = np.add.reduceat(old.finite, starts, axis=1)
    new.least[:] = np.fmin.reduceat(old.least, starts, axis=1)
    new.greatest[:] = np.fmax.reduceat(old.greatest, starts, axis=1)
    # Shares are summed, since a sum of the values could overflow.
    shares = old.finite / np.maximum(new.finite, 1).repeat(lengths, axis=1)
    with np.errstate(over="ignore"):
        means = np.add.reduceat(np.where(old.finite, old.mean * shares, 0), starts, axis=1)
    new.mean[:] = means.clip(new.least, new.greatest)
    return merged
