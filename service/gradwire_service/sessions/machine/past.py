"""The history that a session goes on with after a checkpoint is restored."""

import numpy as np
from msgspec.structs import replace

from gradwire_service.sessions.records import tracks
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.history import METRIC, UPDATES, Outline, Point, series_of
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.reports import Reports
from gradwire_service.sessions.records.tracks import BEGAN, ENDED, FIRST, LAST, LAST_UPDATES, Track


def outlined(ledger: Ledger, accumulate: int) -> History:
    """All that a ledger alone knows of its run."""
    updates, metrics = _counted(ledger, accumulate)
    points = {UPDATES: updates.points(), METRIC: metrics.points()}
    return History({series: Track.of(series, own) for series, own in points.items()})


def filled_in(saved: Ledger, accumulate: int, live: History) -> History:
    """What `live` has of a saved ledger's run, and then the rest of the ledger's outline."""
    outline = outlined(saved, accumulate)
    shared = _shared(saved, outline[UPDATES], live)
    rest = {
        UPDATES: _after(outline[UPDATES], shared[UPDATES], LAST),
        METRIC: _after(outline[METRIC], shared[METRIC], ENDED),
    }
    return History.joined([shared, History(rest)])


def resumed(
    ledger: Ledger, past: Ledger, history: History, updates: int, accumulate: int
) -> tuple[Ledger, History, int]:
    """Go back to so many updates. `past` has the outlines of `history`. Also returns the step."""
    history = history.changed(lambda each: each.up_to_last(each.extents()[LAST_UPDATES] <= updates))
    extents = history[UPDATES].extents()
    last, count = extents[[LAST, LAST_UPDATES], -1] if extents.size else (0, 0)
    step = int(last) + (updates - int(count)) * accumulate + ledger.window.count
    # A metric may have followed steps that made no update, which `step` does not count.
    history = history.changed(lambda track: track.not_after(step))
    outline, metrics = (
        each.cut(updates).changed(lambda point: replace(point, step=min(point.step, step)))
        for each in _counted(past, accumulate)
    )
    if updates < ledger.updates:  # Any of its reports may be among those that were cut off.
        ledger = replace(ledger, reports=0, skipped_reports=[], named_metrics={})
    lasts = {
        key: _point_at(key, each.exact, -1)
        for key, each in history.tracks.items()
        if each.exact.size
    }
    kept = {key: point for key, point in lasts.items() if key != UPDATES and point.step == step}
    ledger = replace(ledger, updates=updates, history=outline, metrics=metrics, kept_reports=kept)
    return ledger, history, step


def in_step_with(ledger: Ledger, history: History) -> Ledger:
    """A ledger whose latest update, last loss and metrics' names are those of this history."""
    exact, outline = history[UPDATES].exact, ledger.history
    if exact.size and not (outline.latest and outline.latest.step >= exact[tracks.STEP, -1]):
        outline = outline.plus(_point_at(UPDATES, exact, -1))
    sent = np.flatnonzero(tracks.was_sent(exact))
    names = dict.fromkeys(history.names, Reports()) | ledger.named_metrics
    earlier_loss = _point_at(UPDATES, exact, sent[-1]) if sent.size else None
    return replace(ledger, history=outline, earlier_loss=earlier_loss, named_metrics=names)


def _shared(saved: Ledger, outline: Track, live: History) -> History:
    """`live`, up to where the two runs parted. An update's step and time identify it."""
    if not outline.size:
        return _before_any_update(saved, live)
    if not (known := live[UPDATES].extents()).size:
        return History()
    steps, times = outline.exact[[tracks.STEP, tracks.TIME]]
    near = known[:, np.searchsorted(known[LAST], steps).clip(max=known.shape[1] - 1)]
    is_shared = (near[FIRST] <= steps) & (steps <= near[LAST])
    is_shared &= (near[BEGAN] <= times) & (times <= near[ENDED])
    parted = steps[is_shared].max(initial=-1)
    # An evaluation of the saved weights belongs to them, even if it was reported after the saving.
    last = parted + saved.window.count if is_shared[-1] else parted

    def shared_part(series: str, track: Track) -> Track:
        extents = track.extents()
        if series == UPDATES:
            return track.up_to_last(extents[LAST] <= parted)
        is_ours, is_early = extents[LAST] <= last, extents[ENDED] <= saved.updated_at
        if is_shared[-1]:
            return track.up_to_last((is_ours | is_early) & (extents[LAST_UPDATES] <= saved.updates))
        return track.up_to_last(is_ours & is_early)

    return History({series: shared_part(series, track) for series, track in live.tracks.items()})


def _before_any_update(saved: Ledger, live: History) -> History:
    """With no update to go by, the reports that the ledger knows of, from its own lifetime."""

    def early_part(track: Track) -> Track:
        extents = track.extents()
        is_early = (saved.created_at <= extents[BEGAN]) & (extents[ENDED] <= saved.updated_at)
        return track.up_to_last(is_early & (extents[LAST_UPDATES] == 0))

    return History({key: early_part(live[key]) for key in map(series_of, saved.named_metrics)})


def _after(track: Track, earlier: Track, field: int) -> Track:
    """The exact points that come after all of `earlier`, by this field of their extents."""
    is_later = track.extents()[field] > earlier.extents()[field].max(initial=-1)
    return Track(track.folded, track.exact[:, is_later])


def _point_at(series: str, exact: tracks.Table, place: int) -> Point:
    step, updates, time, kind, *numbers = exact[:, place].tolist()
    values = [None if np.isnan(number) else number for number in numbers]
    point = Point(int(step), time, updates=int(updates), not_finite=tracks.KINDS[int(kind)])
    if series != UPDATES:
        return replace(point, metric=values[0])
    values[-1] = None if values[-1] is None else abs(int(values[-1]))  # The staleness.
    return replace(point, **dict(zip(tracks.OF_UPDATES, values, strict=True)))


def _counted(ledger: Ledger, accumulate: int) -> list[Outline]:
    """Its two outlines. Points from release 0.1.0 lack their count of updates, so estimate it."""
    end = ledger.history.latest.step if ledger.history.latest else ledger.updates * accumulate

    def counted(point: Point) -> Point:
        if point.updates is not None:
            return point
        return replace(point, updates=max(0, ledger.updates - (end - point.step) // accumulate))

    return [ledger.history.changed(counted), ledger.metrics.changed(counted)]
