"""Changes to a session's settings, parameters and metrics."""

import math
from typing import Any

from gradwire.protocol.errors import Conflict, Invalid, LostData, StepConflict
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine import lifecycle, views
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
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records import events
from gradwire_service.sessions.records.repeats import RequestKey

_FIXED = "A session's wire and its workers' mode are fixed, as its callers rely on them."


def patch(state: State, command: Patch, now: Now) -> Decision:
    if first := state.ledger.repeats.first_reply(command.key):
        return Answer(lambda: views.describe(state, now.steady, first))
    setup, progress = lifecycle.changed(state, command.changes, command.limits)
    if not setup.has_same_protocol(state.setup):
        raise Invalid(f"{_FIXED} Fork the session to change them.")
    event = events.Changed(setup.stored_settings, progress, **at(state, now, command.key))
    event.prepared = setup
    return Commit(event, wake=True, reply=lambda after: views.describe(after, now.wall))


def measure(state: State, command: Measure, now: Now) -> Decision:
    ledger, settings, value = state.ledger, state.setup.settings, command.value

    def reply(after: State) -> Document:
        return {"step": after.ledger.step, "lr": after.lr}

    if first := ledger.repeats.first_reply(command.key):
        return Answer(
            lambda: {"step": first.step, "lr": state.lr if first.lr is None else first.lr}
        )
    if command.report is not None and ledger.has_report(command.report):
        return Answer(lambda: reply(state))
    progress = settings.schedule.after_metric(ledger.progress, value, settings.optimizer.lr)
    stored = value if math.isfinite(value) else None
    event = events.Measured(stored, progress, command.report, **at(state, now, command.key))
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
    setup = live.setup.with_settings(checkpoint.setup.settings)
    if not setup.has_same_protocol(live.setup):
        raise Conflict(f"{_FIXED} The checkpoint has others. {advice}")
    check_succession(live.setup.settings, setup.settings)
    restored, step = lifecycle.restored_over(ledger, checkpoint, setup)
    event = events.Restored(restored.image(), **at(live, now, command.key))
    event.step = step
    event.prepared, event.arrays = restored, restored.tensors.stored_arrays()
    return Commit(event, wake=True, reply=lambda after: (views.describe(after, now.wall), False))


def mark_loss(state: State, command: MarkLoss, now: Now) -> Decision:
    """The mark goes in the journal, so that every caller from before the loss hears of it."""
    ledger, known = state.ledger, command.known
    is_lost = command.is_lost or ledger.contradicts(known.step, known.stamp)
    if not (is_lost and ledger.epoch == known.epoch and ledger.lost_at <= known.step):
        return Answer(lambda: False)
    event = events.Rewound(known.spending, step=max(ledger.step, known.step) + 1, time=now.wall)
    return Commit(event, wake=True, reply=lambda _: True)


def lost_data() -> LostData:
    return LostData(
        "The store has lost steps that it had acknowledged, as a failover or an old dump can, or "
        "this session was deleted and made again. To go on from what the store has, load the "
        "session's params and step; or restore a checkpoint."
    )


def at(state: State, now: Now, key: RequestKey | None = None) -> dict[str, Any]:
    """The common fields of an event that leaves the step as it is."""
    return {"step": state.ledger.step, "time": now.wall, "key": key and key.text}
