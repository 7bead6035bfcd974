"""What events add to the history. `apply` calls these on its own copy of the ledger."""

from collections.abc import Sequence

from gradwire_service.sessions.records.base import Event, NotFinite
from gradwire_service.sessions.records.history import Point, series_of
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.reports import Reports
from gradwire_service.sessions.records.steps import Arrival, Outcome

_SKIPS_KEPT, _SKIPS_KEPT_BY_NAME = 256, 16


def note_held_loss(ledger: Ledger, worker: str, kind: NotFinite | None) -> None:
    """For a gradient that joins the open round."""
    earlier = ledger.not_finite_in_round if ledger.round else {}
    ledger.not_finite_in_round = earlier | {worker: kind} if kind else earlier


def take_not_finite(ledger: Ledger, event: Event, arrivals: Sequence[Arrival]) -> NotFinite | None:
    """What the window's mean loss is with these gradients, if that is not finite."""
    kinds = {ledger.not_finite_in_round.get(each.worker) for each in arrivals}
    kinds |= {event.not_finite, ledger.not_finite_in_window if ledger.window.count else None}
    kinds.discard(None)
    ledger.not_finite_in_round, ledger.not_finite_in_window = {}, None
    return "NaN" if len(kinds) > 1 else next(iter(kinds), None)


def add_update(
    ledger: Ledger, event: Event, outcome: Outcome, staleness: int | None, kind: NotFinite | None
) -> Point:
    step, loss = event.step - ledger.history_lag, None if kind else outcome.loss
    measures = outcome.lr, outcome.grad_norm, outcome.update_norm, staleness
    point = Point(step, event.time, loss, None, *measures, ledger.updates, kind)
    if loss is None and (latest := ledger.history.latest) and latest.has_loss:
        ledger.earlier_loss = latest
    ledger.history = ledger.history.plus(point)
    return point


def add_metric(
    ledger: Ledger, event: Event, name: str | None, value: float | None, report: int | None
) -> Point | None:
    """None if the history has this very report from before a resume."""
    step, kind = ledger.history_step, event.not_finite
    point = Point(step, event.time, metric=value, updates=ledger.updates, not_finite=kind)
    reports = reports_of(ledger, name)
    if report is not None:
        reports = reports.plus(report, _SKIPS_KEPT if name is None else _SKIPS_KEPT_BY_NAME)
    if name is None:
        ledger.metrics = ledger.metrics.plus(point)
        ledger.reports, ledger.skipped_reports = reports.count, reports.skipped
    else:
        ledger.named_metrics = ledger.named_metrics | {name: reports}
    if kept := ledger.kept_reports.get(series := series_of(name)):
        ledger.kept_reports = {k: v for k, v in ledger.kept_reports.items() if k != series}
    return (
        None if kept and (kept.step, kept.metric, kept.not_finite) == (step, value, kind) else point
    )


def reports_of(ledger: Ledger, name: str | None) -> Reports:
    if name is None:
        return Reports(ledger.reports, ledger.skipped_reports)
    return ledger.named_metrics.get(name, Reports())


def last_loss(ledger: Ledger) -> Point | None:
    latest = ledger.history.latest
    return latest if latest and latest.has_loss else ledger.earlier_loss
