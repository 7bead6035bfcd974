"""A point of a run, and the outline: a few hundred of them, which the ledger keeps.

The outline is all the history that release 0.1.0 has, and all that an adapter's saved state holds.
It stands in wherever the full history of `tracks.py` is missing.
"""

import math
from collections.abc import Callable
from typing import Annotated

import msgspec

from gradwire_service.sessions.records.base import Frozen, Natural, NotFinite

UPDATES, METRIC, NAMED = "updates", "metric", "metrics."
"""The keys of the series: the updates, the metric with no name, and the prefix of the others."""
MOST_METRICS = 128
_MOST_POINTS = 512


class Point(msgspec.Struct, array_like=True, frozen=True):
    """An update, or a report of a metric. Release 0.1.0 ignores the fields after `staleness`."""

    step: Natural
    time: float
    loss: float | None = None
    metric: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    update_norm: float | None = None
    staleness: Natural | None = None
    updates: Natural | None = None
    """The count of updates at this point."""
    not_finite: NotFinite | None = None
    """What the loss or the metric was, if it was sent and yet is None."""

    @property
    def has_loss(self) -> bool:
        return self.loss is not None or self.not_finite is not None


class Outline(Frozen, frozen=True):
    """One point of every `stride`, and the latest. The stride doubles whenever the list is full.

    It is the first that has a loss, since a run may send its loss only now and then.
    """

    kept: Annotated[list[Point], msgspec.Meta(max_length=_MOST_POINTS)] = []
    latest: Point | None = None
    seen: Natural = 0
    stride: Annotated[int, msgspec.Meta(ge=1, le=2**53)] = 1

    def plus(self, point: Point) -> "Outline":
        kept, stride = self.kept, self.stride
        if self.seen % stride == 0:
            if len(kept) == _MOST_POINTS:
                pairs = zip(kept[::2], kept[1::2], strict=True)
                kept, stride = [b if b.has_loss > a.has_loss else a for a, b in pairs], stride * 2
            kept = [*kept, point]
        elif kept and not kept[-1].has_loss and point.has_loss:
            kept = [*kept[:-1], point]
        return Outline(kept, point, self.seen + 1, stride)

    def points(self) -> list[Point]:
        if self.latest is None or self.kept[-1:] == [self.latest]:
            return self.kept
        return [*self.kept, self.latest]

    def changed(self, change: Callable[[Point], Point]) -> "Outline":
        latest = self.latest and change(self.latest)
        return Outline(list(map(change, self.kept)), latest, self.seen, self.stride)

    def cut(self, updates: int) -> "Outline":
        """Without the points at the end that came after so many updates."""
        if self.latest is None or (self.latest.updates or 0) <= updates:
            return self
        kept = list(self.kept)
        while kept and (kept[-1].updates or 0) > updates:
            kept.pop()
        if not kept:
            return Outline()
        return Outline(kept, kept[-1], (len(kept) - 1) * self.stride + 1, self.stride)


def series_of(name: str | None) -> str:
    return METRIC if name is None else NAMED + name


def not_finite(value: float | None) -> NotFinite | None:
    if value is None or math.isfinite(value):
        return None
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
