"""Workers joining and leaving a session."""

import time

from gradwire.protocol.errors import NotFound, quoted, suggestion
from gradwire_service.sessions import events
from gradwire_service.sessions.repeats import RequestKey
from gradwire_service.sessions.roster import Roster
from gradwire_service.sessions.session import Session
from gradwire_service.sessions.settings import Workers
from gradwire_service.sessions.state import State

_ABANDONED = "The workers of this round gave it up and left, so its gradients were dropped."


async def join(session: Session, worker: str, key: RequestKey | None) -> None:
    async def attempt(state: State) -> None:
        if state.ledger.annex.repeats.first_reply(key):
            return
        await _drop_abandoned_round(session, state, worker)
        if _roster_for(session, state, worker).is_changed_by_joining(worker):
            await enrol(session, state, worker, key)
        elif key:
            await _note(session, state, key)

    await session.transact(attempt)


async def leave(session: Session, worker: str, key: RequestKey | None) -> None:
    async def attempt(state: State) -> None:
        if not state.ledger.annex.repeats.first_reply(key):
            await _strike_off(session, state, worker, key)
        await _drop_abandoned_round(session, state, worker)

    await session.transact(attempt)


async def enrol(session: Session, state: State, worker: str, key: RequestKey | None = None) -> None:
    """Within a transaction: undo the worker's leaving, or give it the place of one that left."""
    await make_room(session, state, worker)
    event = events.Joined(worker, step=state.ledger.step, time=time.time(), key=key and key.text)
    await session.commit(event, wake=True)
    await session.settled()


async def make_room(session: Session, state: State, worker: str) -> None:
    """Within a transaction: at the limit, forget whoever has been gone longest."""
    ledger, limits = state.ledger, session.host.limits
    if worker in ledger.members or len(ledger.members) < limits.max_workers:
        return
    if gone := _roster_for(session, state, worker).longest_gone():
        await session.commit(events.Left(gone, True, step=ledger.step, time=time.time()))
        await session.settled()
    limits.check("max_workers", len(ledger.members) + 1, "The number of workers")


async def _strike_off(session: Session, state: State, worker: str, key: RequestKey | None) -> None:
    ledger, workers = state.ledger, state.setup.settings.workers
    if _roster_for(session, state, worker).is_changed_by_leaving(worker):
        await make_room(session, state, worker)
        event = events.Left(worker, step=ledger.step, time=time.time(), key=key and key.text)
        await session.commit(event, wake=True)
    elif worker not in ledger.members and workers and workers.count:
        raise NotFound(f"There is no worker {quoted(worker)}; {suggestion(worker, ledger.members)}")
    elif key:
        await _note(session, state, key)


async def _drop_abandoned_round(session: Session, state: State, worker: str) -> None:
    """Or the first of the next run's workers would close it alone, and be a step ahead for good."""
    if _roster_for(session, state, worker).is_round_abandoned():
        outcome = events.Outcome("dropped", state.ledger.progress, reason=_ABANDONED)
        event = events.Closed(outcome, step=state.ledger.step + 1, time=time.time())
        await session.commit(event, wake=True)
        await session.settled()


async def _note(session: Session, state: State, key: RequestKey) -> None:
    """Store the key of a request that changes nothing now, since a late copy of it might."""
    ledger, settings = state.ledger, state.setup.stored_settings
    await session.commit(
        events.Changed(settings, ledger.progress, step=ledger.step, time=time.time(), key=key.text)
    )


def workers_for(session: Session, state: State, worker: str) -> Workers:
    """The `workers` setting, once it is known that there is one and that the name is allowed."""
    if (workers := state.setup.settings.workers) is None:
        raise NotFound("This session has no workers.")
    session.host.limits.check("max_name_length", len(worker), "The worker's name")
    return workers


def _roster_for(session: Session, state: State, worker: str) -> Roster:
    return Roster(state.ledger, workers_for(session, state, worker), state.now)
