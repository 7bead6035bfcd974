"""A worker's part in the roll call: its actions, and listening for a call."""

import asyncio
import time

from gradwire_service.sessions import events, joining
from gradwire_service.sessions.attendance import Attendance
from gradwire_service.sessions.events import RollAction
from gradwire_service.sessions.roll import Start
from gradwire_service.sessions.session import Session
from gradwire_service.sessions.state import State
from gradwire_service.sessions.views import Document

_POLL_SECONDS, _POLLS = 0.25, 80


async def act(session: Session, action: RollAction) -> Document:
    """Only what changes something is committed, and a process that was replaced changes nothing."""
    worker, token, kind = action.worker, action.token, action.kind

    async def attempt(state: State) -> Document:
        seen = _view(session, state, worker, token)
        may_act = seen["is_current"] and seen["role"] != "founder"
        is_news = {
            "start": not seen["is_current"],
            "call": may_act,
            "answer": seen["is_called"],
            "join": may_act and seen["role"] != "peer",
            "follow": may_act and seen["role"] != "follower",
            "withdraw": may_act and seen["role"] != "undecided",
            "regroup": may_act and seen["team"] == "restarted",
        }
        if not is_news[kind]:
            return seen
        # Without a `count` to size the roll by, each start takes one of `max_workers` places.
        if state.setup.mode == "async" and worker not in state.ledger.members:
            await joining.enrol(session, state, worker)
        await _commit(session, state, action)
        return _view(session, state, worker, token)

    return await session.transact(attempt)


async def answer_for(session: Session, state: State, worker: str) -> None:
    """Within a transaction: answer any call for a worker whose step is waiting."""
    roll = state.ledger.annex.roll
    if roll.is_calling(worker):
        await _commit(session, state, RollAction(worker, roll.starts[worker].token, "answer"))
        await session.settled()


async def look(session: Session, worker: str, token: str, wait: bool) -> Document:
    """With `wait`, return once the worker is called or replaced, or after 20 seconds."""
    state = await session.current()
    for _ in range(_POLLS * wait):
        roll = state.ledger.annex.roll
        if roll.starts.get(worker, Start()).token != token or roll.is_calling(worker):
            break
        # This polls, since waking every listener at every commit would slow each round down.
        await asyncio.sleep(_POLL_SECONDS)
        await session.wait(0)
        state = await session.current(trust=True)
    return _view(session, state, worker, token)


async def _commit(session: Session, state: State, action: RollAction) -> None:
    ledger, settings = state.ledger, state.setup.stored_settings
    event = events.Changed(settings, ledger.progress, step=ledger.step, time=time.time())
    event.sections = [action.as_section()]
    await session.commit(event, wake=action.kind in ("start", "call"))


def _view(session: Session, state: State, worker: str, token: str) -> Document:
    roll, workers = state.ledger.annex.roll, joining.workers_for(session, state, worker)
    start = roll.starts.get(worker, Start())
    attendance = Attendance(state.ledger, workers, worker, state.now)
    return {
        "is_current": start.token == token,
        "is_called": start.token == token and roll.is_calling(worker),
        "role": start.role,
        "team": attendance.team,
        "silent": attendance.silent,
        "gone": attendance.gone,
        "followers": attendance.followers,
        "first": attendance.first,
        "is_round_stale": attendance.is_round_stale,
        "restored_at_step": roll.restored_at_step,
    }
