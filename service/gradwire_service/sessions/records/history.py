"""A record of the run that stays small however long the run is."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from gradwire_service.sessions.records.base import Frozen, Natural

_MOST_POINTS = 512


class Point(msgspec.Struct, array_like=True, frozen=True):
    step: Natural
    time: float
    loss: float | None = None
    metric: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    update_norm: float | None = None
    staleness: Natural | None = None
    updates: Natural | None = None
    """The count of updates at this point. It is not shown, and release 0.1.0 ignores it."""


class Series(Frozen, frozen=True):
    """Every `stride`th point, and the latest. The stride doubles whenever the list is full."""

    kept: Annotated[list[Point], msgspec.Meta(max_length=_MOST_POINTS)] = []
    latest: Point | None = None
    seen: Natural = 0
    stride: Annotated[int, msgspec.Meta(ge=1, le=2**53)] = 1

    def plus(self, point: Point) -> "Series":
        kept, stride = self.kept, self.stride
        if self.seen % stride == 0:
            if len(kept) == _MOST_POINTS:
                kept, stride = kept[::2], stride * 2
            kept = [*kept, point]
        return Series(kept, point, self.seen + 1, stride)

    def points(self) -> list[Point]:
        if self.latest is None or self.kept[-1:] == [self.latest]:
            return self.kept
        return [*self.kept, self.latest]

    def cut(self, updates: int, count_of: Callable[[Point], int]) -> "Series":
        """Without the points at the end that came after so many updates."""
        if self.latest is None or count_of(self.latest) <= updates:
            return self
        kept = list(self.kept)
        while kept and count_of(kept[-1]) > updates:
            kept.pop()
        if not kept:
            return Series()
        return Series(kept, kept[-1], (len(kept) - 1) * self.stride + 1, self.stride)


def as_of(
    updates: int, history: Series, metrics: Series, done: int, accumulate: int
) -> tuple[Series, Series, int]:
    """Cut a run of `done` updates back to `updates`. Returns both series and that update's step."""
    if not updates:
        return Series(), Series(), 0
    end = history.latest.step if history.latest else done * accumulate

    def count_of(point: Point) -> int:
        if point.updates is None:  # From release 0.1.0.
            return done - (end - point.step) // accumulate
        return point.updates

    history, metrics = history.cut(updates, count_of), metrics.cut(updates, count_of)
    last = history.latest or Point(0, 0.0, updates=0)
    step = last.step + (updates - count_of(last)) * accumulate

    def not_later(point: Point) -> Point:
        """A metric may have followed steps that made no update, which `step` does not count."""
        return msgspec.structs.replace(point, step=min(point.step, step))

    kept, latest = list(map(not_later, metrics.kept)), metrics.latest and not_later(metrics.latest)
    return history, Series(kept, latest, metrics.seen, metrics.stride), step


def merge(updates: Series, metrics: Series) -> list[Point]:
    """Both series by step. A metric joins the point of its step, unless that has one already."""
    points: list[Point] = []
    for point in sorted([*updates.points(), *metrics.points()], key=lambda point: point.step):
        if points and points[-1].step == point.step and points[-1].metric is None:
            points[-1] = msgspec.structs.replace(points[-1], metric=point.metric)
        else:
            points.append(point)
    return points
