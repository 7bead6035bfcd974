"""Changes to a session's settings, parameters and metrics."""

from typing import Any, cast

from gradwire.protocol.errors import Conflict, Invalid, LostData, StepConflict, quoted
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine import lifecycle, next_rate, recording, views
from gradwire_service.sessions.machine.apply import apply
from gradwire_service.sessions.machine.commands import (
    Answer,
    Commit,
    Decision,
    MarkLoss,
    Measure,
    Now,
    Patch,
    ReplaceParams,
    Restore,
)
from gradwire_service.sessions.machine.privacy import check_succession
from gradwire_service.sessions.machine.shards.asking import SlicedTensors
from gradwire_service.sessions.machine.shards.setups import SliceSetup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records import events
from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.records.history import MOST_METRICS, not_finite
from gradwire_service.sessions.records.repeats import RequestKey

_FIXED = "A session's wire, shards and workers' mode are fixed, as its callers rely on them."


def patch(state: State, command: Patch, now: Now) -> Decision:
    if first := state.ledger.repeats.first_reply(command.key):
        return Answer(lambda: views.describe(state, now.steady, first))
    changes = next_rate.resolved(state, command.changes)
    setup, progress = lifecycle.changed(state, changes, command.limits)
    if not setup.has_same_protocol(state.setup):
        raise Invalid(f"{_FIXED} Fork the session to change them.")
    event = events.Changed(setup.stored_settings, progress, **at(state, now, command.key))
    event.prepared = setup
    if command.is_dry_run:
        return Answer(lambda: views.describe(apply(state, event).state, now.wall))
    return Commit(event, wake=True, reply=lambda after: views.describe(after, now.wall))


def measure(state: State, command: Measure, now: Now) -> Decision:
    ledger, settings, name, value = state.ledger, state.setup.settings, command.name, command.value

    def reply(after: State) -> Document:
        return {"step": after.ledger.step, "lr": after.lr}

    if first := ledger.repeats.first_reply(command.key):
        return Answer(
            lambda: {"step": first.step, "lr": state.lr if first.lr is None else first.lr}
        )
    if command.report is not None and recording.reports_of(ledger, name).has(command.report):
        return Answer(lambda: reply(state))
    if name and name not in ledger.named_metrics and len(ledger.named_metrics) >= MOST_METRICS:
        raise Invalid(
            f"A session takes {MOST_METRICS} names of metrics, and {quoted(name)} would be one "
            "more. Report each metric under the same name every time."
        )
    progress = ledger.progress
    if settings.schedule.watches(name):
        progress = settings.schedule.after_metric(progress, value, settings.optimizer.lr)
    stored = None if (kind := not_finite(value)) else value
    event = events.Measured(stored, progress, command.report, name, **at(state, now, command.key))
    event.not_finite = kind
    return Commit(event, reply=reply)


def replace_params(state: State, command: ReplaceParams, now: Now) -> Decision:
    ledger = state.ledger

    def reply(after: State, applied: bool = True) -> Document:
        return {"step": after.ledger.step, "stamp": after.ledger.stamp, "applied": applied}

    if first := ledger.repeats.first_reply(command.key):
        return Answer(lambda: {"step": first.step, "stamp": first.stamp, "applied": True})
    if command.initial and ledger.has_params:
        return Answer(lambda: reply(state, applied=False))
    if bounding := state.setup.bounding:
        bounding.require_inside(command.params.values)
    event = events.Replaced(**at(state, now, command.key))
    # A new step sends callers to the new parameters. None can hold others before the first step.
    event.step += bool(ledger.step or (state.setup.mode and ledger.has_params))
    event.vector = Vector(command.params)
    return Commit(event, wake=True, reply=reply)


def restore(live: State, command: Restore, now: Now) -> Decision:
    checkpoint, ledger = command.checkpoint, live.ledger
    if first := ledger.repeats.first_reply(command.key):
        return Answer(
            lambda: (views.describe(live, now.steady, first), first.stamp == ledger.epoch)
        )
    if checkpoint.only_at_step not in (None, ledger.step):
        detail = f"The checkpoint's only_at_step has passed: the session is at step {ledger.step}."
        raise StepConflict(detail, step=ledger.step)
    advice = "Restore it under a new id instead."
    live.setup.require_same_tensors(checkpoint.setup, advice)
    if checkpoint.needs_its_order and checkpoint.setup.layout.names != live.setup.layout.names:
        raise Conflict(f"The checkpoint has the tensors in another order. {advice}")
    settings = checkpoint.setup.settings
    # Tags describe the session's run, whichever run this state was saved from.
    tags = (not checkpoint.starts_over and live.setup.settings.tags) or settings.tags
    kept = {"tags": tags, "shards": live.setup.settings.shards}
    setup = live.setup.with_settings(settings.model_copy(update=kept))
    if not setup.has_same_protocol(live.setup):
        raise Conflict(f"{_FIXED} The checkpoint has others. {advice}")
    check_succession(live.setup.settings, setup.settings)
    setup.check(command.limits)
    restored, history, step = lifecycle.restored_over(live, command.live_history, checkpoint, setup)
    event = events.Restored(restored.image(), **at(live, now, command.key))
    event.step, event.history = step, history
    event.prepared, event.arrays = restored, restored.tensors.stored_arrays()
    return Commit(event, wake=True, reply=lambda after: (views.describe(after, now.wall), False))


def restoring_slice(event: Event, setup: SliceSetup) -> Event:
    """One slice's own form of a sharded session's restore."""
    whole = cast(State, event.prepared)
    source = cast(SlicedTensors, whole.loaded).source
    assert source
    restored = State(setup, whole.ledger, source(setup))
    own = events.Restored(restored.image(), step=event.step, time=event.time, key=event.key)
    own.commit, own.prepared, own.arrays = event.commit, restored, restored.tensors.stored_arrays()
    return own


def mark_loss(state: State, command: MarkLoss, now: Now) -> Decision:
    """The mark goes in the journal, so that every caller from before the loss hears of it."""
    ledger, known = state.ledger, command.known
    is_lost = command.is_lost or ledger.contradicts(known.step, known.stamp)
    if not (is_lost and ledger.epoch == known.epoch and ledger.lost_at <= known.step):
        return Answer(lambda: False)
    event = events.Rewound(known.spending, step=max(ledger.step, known.step) + 1, time=now.wall)
    return Commit(event, wake=True, reply=lambda _: True)


def no_change(state: State, now: Now) -> Event:
    """An event that only moves the session on to another commit."""
    return events.Changed(state.setup.stored_settings, state.ledger.progress, **at(state, now))


def lost_data() -> LostData:
    return LostData(
        "The store has lost steps that it had acknowledged, as a failover or an old dump can, or "
        "this session was deleted and made again. To go on from what the store has, load the "
        "session's params and step; or restore a checkpoint."
    )


def at(state: State, now: Now, key: RequestKey | None = None) -> dict[str, Any]:
    """The common fields of an event that leaves the step as it is."""
    return {"step": state.ledger.step, "time": now.wall, "key": key and key.text}
