"""A record of the run that stays small however long the run is."""

from typing import Annotated

import msgspec

from gradwire_service.sessions.events import Natural, Stored

_MOST_POINTS = 512


class Point(msgspec.Struct, array_like=True):
    step: Natural
    time: float
    loss: float | None = None
    metric: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    update_norm: float | None = None
    staleness: Natural | None = None


class Series(Stored):
    """Every `stride`th point, and the latest. The stride doubles whenever the list is full."""

    kept: Annotated[list[Point], msgspec.Meta(max_length=_MOST_POINTS)] = []
    latest: Point | None = None
    seen: Natural = 0
    stride: Annotated[int, msgspec.Meta(ge=1, le=2**53)] = 1

    def add(self, point: Point) -> None:
        if self.seen % self.stride == 0:
            if len(self.kept) == _MOST_POINTS:
                self.kept, self.stride = self.kept[::2], self.stride * 2
            self.kept.append(point)
        self.latest = point
        self.seen += 1

    def points(self) -> list[Point]:
        if self.latest is None or self.kept[-1:] == [self.latest]:
            return self.kept
        return [*self.kept, self.latest]


def merge(updates: Series, metrics: Series) -> list[Point]:
    """Both series by step. A metric joins the point of its step, unless that has one already."""
    points: list[Point] = []
    for point in sorted([*updates.points(), *metrics.points()], key=lambda point: point.step):
        if points and points[-1].step == point.step and points[-1].metric is None:
            points[-1] = msgspec.structs.replace(points[-1], metric=point.metric)
        else:
            points.append(point)
    return points
