"""A history as callers read it: points by step, some of which stand for a stretch."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records import tracks
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.history import METRIC, NAMED, UPDATES
from gradwire_service.sessions.records.tracks import KINDS, OF_UPDATES, Stretches, Table, Track

_EMPTY: Document = dict.fromkeys(["step", "time", "loss", METRIC, *OF_UPDATES[1:]])


def read(history: History, first: int, last: int, most: int) -> Document:
    """From step `first` to `last`, with up to `most` points of each series."""
    points: list[Document] = []
    first_at: dict[int, Document] = {}
    is_thinned = False
    for series, whole in history.tracks.items():
        if (track := whole.within(first, last)).size > most:
            track, is_thinned = track.folded_to(most - 1, keep_exact=1), True
        for point in _points(series, track):
            step = point["step"]
            if "stretch" in point:
                points.append(point)
            elif series == UPDATES or not _join(first_at.get(step), series, point):
                points.append(point)
                first_at.setdefault(step, point)
    return {"points": sorted(points, key=itemgetter("step")), "thinned": is_thinned}


def _points(series: str, track: Track) -> Iterator[Document]:
    folded, keys = Stretches.of(track.folded), OF_UPDATES if series == UPDATES else (series,)
    extents = folded.extent[[tracks.FIRST, tracks.LAST, tracks.COUNT, tracks.NOT_FINITE]]
    measures = zip(folded.finite.T.astype(int).tolist(), *map(_by_place, folded[3:]), strict=True)
    for point, (first, last, count, not_finite), measured in zip(
        _exact_points(series, folded.point), extents.T.astype(int).tolist(), measures, strict=True
    ):
        if count > 1:
            values = _values(keys, measured, not_finite)
            point["stretch"] = {"first": first, "last": last, "count": count, "values": values}
        yield point
    yield from _exact_points(series, track.exact)


def _values(keys: tuple[str, ...], measured: tuple[list[Any], ...], not_finite: int) -> Document:
    values = {}
    for key, count, mean, least, greatest in zip(keys, *measured, strict=True):
        others = not_finite if key == keys[0] else 0
        if count or others:
            found = {"count": count, "mean": mean, "min": least, "max": greatest}
            values[key] = found | {"not_finite": others}
    return values


def _exact_points(series: str, table: Table) -> Iterator[Document]:
    steps, kinds = table[[tracks.STEP, tracks.KIND]].astype(int).tolist()
    rows = zip(steps, table[tracks.TIME].tolist(), _by_place(table[tracks.VALUES :]), strict=True)
    for (step, time, values), kind in zip(rows, kinds, strict=True):
        point = _EMPTY.copy()
        point["step"], point["time"] = step, time
        if series == UPDATES:
            point["loss"], point["lr"], point["grad_norm"], point["update_norm"], stale = values
            point["staleness"] = None if stale is None else int(stale)
        elif series == METRIC:
            point[METRIC] = values[0]
        else:
            point["metrics"] = {series.removeprefix(NAMED): values[0]}
        if kind:
            point["not_finite"] = {"loss" if series == UPDATES else series: KINDS[kind]}
        yield point


def _join(point: Document | None, series: str, report: Document) -> bool:
    """Put a report in the point of its step, unless that has one of the same metric already."""
    if point is None or series in point.get("not_finite", ()):
        return False
    if series == METRIC:
        if point[METRIC] is not None:
            return False
        point[METRIC] = report[METRIC]
    elif series.removeprefix(NAMED) in point.get("metrics", ()):
        return False
    for key in report.keys() - _EMPTY.keys():
        point[key] = point.get(key, {}) | report[key]
    return True


def _by_place(table: Table) -> list[list[Any]]:
    return np.where(np.isnan(table), np.array(None), table).T.tolist()  # type: ignore[no-any-return]
