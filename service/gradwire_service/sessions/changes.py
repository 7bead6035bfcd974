"""All that changes a session, apart from steps and who its workers are."""

import math
import time
from collections.abc import Mapping
from typing import Any

from gradwire.protocol.errors import Conflict, Invalid, StepConflict
from gradwire.protocol.layout import Packed
from gradwire_service.optim import Progress
from gradwire_service.sessions import creation, events, views
from gradwire_service.sessions.checkpoints import Checkpoint
from gradwire_service.sessions.limits import Limits
from gradwire_service.sessions.repeats import FirstReply, RequestKey
from gradwire_service.sessions.session import Session, require_birth
from gradwire_service.sessions.settings import OF_CREATION, sets_lr
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.state import State
from gradwire_service.sessions.tensors import Cargo
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.vectors import Vector
from gradwire_service.sessions.views import Document

_FIXED = "A session's wire and its workers' mode are fixed, as its callers rely on them."


def changed(state: State, changes: Mapping[str, Any], limits: Limits) -> tuple[Setup, Progress]:
    """The setup and the schedule's progress that these changes lead to."""
    for name in OF_CREATION:
        if name in changes:
            raise Invalid(f"{name} is not a setting that can be changed.")
    old = state.setup.settings
    setup = state.setup.with_settings(old.changed(changes))
    setup.check(limits)
    setup.check_effects(state.setup)
    new = setup.settings
    has_new_lr = new.optimizer.lr != old.optimizer.lr or sets_lr(changes)
    return setup, new.schedule.carried_over(old.schedule, state.ledger.progress, has_new_lr)


async def patch(session: Session, changes: Mapping[str, Any], key: RequestKey | None) -> Document:
    async def attempt(state: State) -> Document:
        if not (first := _first_reply(state, key)):
            old, limits = state.setup, session.host.limits
            setup, progress = await offload(1024 * len(old.layout), changed, state, changes, limits)
            if not setup.speaks_as(old):
                raise Invalid(f"{_FIXED} Fork the session to change them.")
            session.host.admit(session, setup.nbytes)
            event = events.Changed(setup.stored_settings, progress, **_now(state, key))
            await session.commit(event, wake=True)
        return views.describe(session.key.id, state, first)

    return await session.transact(attempt)


async def measure(
    session: Session, value: float, report: int | None, key: RequestKey | None
) -> Document:
    async def attempt(state: State) -> Document:
        ledger, settings = state.ledger, state.setup.settings
        if first := _first_reply(state, key):
            return {"step": first.step, "lr": state.lr if first.lr is None else first.lr}
        if report is None or not ledger.has_report(report):
            progress = settings.schedule.after_metric(ledger.progress, value, settings.optimizer.lr)
            stored = value if math.isfinite(value) else None
            await session.commit(events.Measured(stored, progress, report, **_now(state, key)))
        return {"step": ledger.step, "lr": state.lr}

    return await session.transact(attempt)


async def replace_params(
    session: Session, birth: str, params: Packed, initial: bool, key: RequestKey | None
) -> Document:
    async def attempt(state: State) -> Document:
        ledger = state.ledger
        require_birth(state, birth)
        if first := _first_reply(state, key):
            return {"step": first.step, "stamp": first.stamp, "applied": True}
        if applied := not (initial and ledger.has_params):
            if not payload.sections:
                await payload.add(Vector(params).sections())
            event = events.Replaced(**_now(state, key))
            event.step += bool(ledger.step or (state.setup.mode and ledger.has_params))
            await session.commit(event, [payload], Cargo(Vector(params)), wake=True)
        return {"step": ledger.step, "stamp": ledger.stamp, "applied": applied}

    async with session.payload() as payload:
        return await session.transact(attempt)


async def restore(
    session: Session, checkpoint: Checkpoint, key: RequestKey | None
) -> tuple[Document, bool]:
    """The session, and whether this is a resend of the request that made it."""

    async def attempt(live: State) -> tuple[Document, bool]:
        if not (first := _first_reply(live, key)):
            if checkpoint.only_at_step not in (None, now := live.ledger.step):
                detail = f"The checkpoint's only_at_step has passed: the session is at step {now}."
                raise StepConflict(detail, step=now)
            layout = live.setup.layout
            advice = "Restore it under a new id instead."
            creation.check_same_tensors(layout, checkpoint.setup.layout, advice)
            if checkpoint.setup.needs_hessian and checkpoint.setup.layout.names != layout.names:
                raise Conflict(f"The checkpoint has the tensors in another order. {advice}")
            setup = live.setup.with_settings(checkpoint.setup.settings)
            if not setup.speaks_as(live.setup):
                raise Conflict(f"{_FIXED} The checkpoint has others. {advice}")
            session.host.admit(session, setup.nbytes)
            await setup.load_kernels()
            state = await offload(setup.nbytes, checkpoint.state, setup)
            step = max(live.ledger.step, state.ledger.step) + 1
            checkpoint.resume(state, step, live.ledger)
            state.ledger.take_over_from(live.ledger)
            async with session.payload() as payload:
                await payload.add(state.tensors.sections())
                event = events.Restored(state.image(), **_now(live, key))
                event.step = step
                event.image.sections = payload.sections
                await session.commit(event, [payload], restored=state, wake=True)
        made_it = first is not None and first.stamp == live.ledger.birth
        return views.describe(session.key.id, live, first), made_it

    return await session.transact(attempt)


def _first_reply(state: State, key: RequestKey | None) -> FirstReply | None:
    return state.ledger.annex.repeats.first_reply(key)


def _now(state: State, key: RequestKey | None) -> dict[str, Any]:
    return {"step": state.ledger.step, "time": time.time(), "key": key and key.text}
