"""The history that a session goes on with after a checkpoint is restored."""

import numpy as np
from msgspec.structs import replace

from gradwire_service.sessions.records import tracks
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.history import METRIC, UPDATES, Outline, Point
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.reports import Reports
from gradwire_service.sessions.records.tracks import BEGAN, ENDED, FIRST, LAST, LAST_UPDATES, Track


def outlined(ledger: Ledger, accumulate: int) -> History:
    """All that a ledger alone knows of its run."""
    updates, metrics = _counted(ledger, accumulate)
    points = {UPDATES: updates.points(), METRIC: metrics.points()}
    return History({series: Track.of(series, own) for series, own in points.items()})


def filled_in(ledger: Ledger, accumulate: int, live: History) -> History:
    """A ledger's outline, with every point that `live` has of the same run.

    The two may have parted since. A point's step and time show that they had not yet done so there.
    """
    outline = outlined(ledger, accumulate)
    steps, times = outline[UPDATES].exact[[tracks.STEP, tracks.TIME]]
    if not (known := live[UPDATES].extents()).size:
        return outline
    near = known[:, np.searchsorted(known[LAST], steps).clip(max=known.shape[1] - 1)]
    is_shared = (near[FIRST] <= steps) & (steps <= near[LAST])
    is_shared &= (near[BEGAN] <= times) & (times <= near[ENDED])
    if not is_shared.any():
        return outline
    parted = steps[is_shared].max()

    def shared_part(series: str) -> Track:
        extents = live[series].extents()
        if series == UPDATES or not is_shared[-1]:
            is_kept = extents[LAST] <= parted
        else:  # Metrics may have followed the last update.
            is_kept = extents[LAST_UPDATES] <= ledger.updates
        if series != UPDATES:
            is_kept &= extents[ENDED] <= ledger.updated_at
        kept = live[series].up_to_last(is_kept)
        mark = (LAST, tracks.STEP) if series == UPDATES else (ENDED, tracks.TIME)
        folded, exact = outline[series]
        is_later = exact[mark[1]] > kept.extents()[mark[0]].max(initial=-1)
        return Track.joined([kept, Track(folded, exact[:, is_later])])

    return History({series: shared_part(series) for series in live.tracks | outline.tracks})


def cut(history: History, updates: int, accumulate: int) -> tuple[History, int]:
    """The run as it was after so many updates, and the step of the last of them."""
    if not updates:
        return History(), 0
    history = history.changed(lambda each: each.up_to_last(each.extents()[LAST_UPDATES] <= updates))
    extents = history[UPDATES].extents()
    last, count = extents[[LAST, LAST_UPDATES], -1] if extents.size else (0, 0)
    step = int(last) + (updates - int(count)) * accumulate
    # A metric may have followed steps that made no update, which `step` does not count.
    return history.changed(lambda track: track.not_after(step)), step


def cut_outlines(past: Ledger, updates: int, accumulate: int, step: int) -> list[Outline]:
    """As `cut`, for the outlines of the updates and of the metric."""
    return [
        outline.cut(updates).changed(lambda point: replace(point, step=min(point.step, step)))
        if updates
        else Outline()
        for outline in _counted(past, accumulate)
    ]


def in_step_with(ledger: Ledger, history: History) -> Ledger:
    """A ledger whose latest update, last loss and metrics' names are those of this history."""
    exact, outline = history[UPDATES].exact, ledger.history
    if exact.size and not (outline.latest and outline.latest.step >= exact[tracks.STEP, -1]):
        outline = outline.plus(_update_at(exact, -1))
    sent = np.flatnonzero(tracks.was_sent(exact))
    names = dict.fromkeys(history.names, Reports()) | ledger.named_metrics
    earlier_loss = _update_at(exact, sent[-1]) if sent.size else None
    return replace(ledger, history=outline, earlier_loss=earlier_loss, named_metrics=names)


def _update_at(exact: tracks.Table, place: int) -> Point:
    step, updates, time, kind, *values = exact[:, place].tolist()
    loss, lr, grad_norm, update_norm, staleness = (None if np.isnan(v) else v for v in values)
    staleness = None if staleness is None else abs(int(staleness))
    measures = lr, grad_norm, update_norm, staleness
    return Point(int(step), time, loss, None, *measures, int(updates), tracks.KINDS[int(kind)])


def _counted(ledger: Ledger, accumulate: int) -> list[Outline]:
    """Its two outlines. Points from release 0.1.0 lack their count of updates, so estimate it."""
    end = ledger.history.latest.step if ledger.history.latest else ledger.updates * accumulate

    def counted(point: Point) -> Point:
        if point.updates is not None:
            return point
        return replace(point, updates=max(0, ledger.updates - (end - point.step) // accumulate))

    return [ledger.history.changed(counted), ledger.metrics.changed(counted)]
