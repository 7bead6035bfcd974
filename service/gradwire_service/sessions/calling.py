"""A worker's part in the roll call: saying something, and listening for a call."""

import asyncio
import time

from gradwire_service.sessions import events
from gradwire_service.sessions.events import Said
from gradwire_service.sessions.joining import roster_for
from gradwire_service.sessions.session import Session
from gradwire_service.sessions.state import State
from gradwire_service.sessions.views import Document

_LOOK_SECONDS, _LOOKS = 0.25, 80


async def say(session: Session, said: Said, call: int) -> Document:
    """`call` is the one that is given up. Only what changes something is committed."""

    async def attempt(state: State) -> Document:
        ledger, seen = state.ledger, _view(session, state, said.worker, said.token)
        is_news = {
            "start": not seen["is_current"],
            "call": seen["others"] == "on_call",
            "here": seen["is_called"],
            "give_up": seen["others"] == "on_call" and seen["answered"] < call <= seen["calls"],
        }
        if is_news[said.say]:
            event = events.Changed(
                state.setup.stored_settings, ledger.progress, step=ledger.step, time=time.time()
            )
            event.sections = [said.as_section()]
            await session.commit(event, wake=True)
        return _view(session, state, said.worker, said.token)

    return await session.transact(attempt)


async def look(session: Session, worker: str, token: str, wait: bool) -> Document:
    """With `wait`, return once the worker is called or replaced, or after 20 seconds."""
    state = await session.current()
    for _ in range(_LOOKS * wait):
        roll = state.ledger.annex.roll
        if roll.start_of(worker).token != token or roll.is_calling(worker):
            break
        # Not woken by news, or each round would have to pay for each listener.
        await asyncio.sleep(_LOOK_SECONDS)
        await session.wait(0)
        state = await session.current(trust=True)
    return _view(session, state, worker, token)


def _view(session: Session, state: State, worker: str, token: str) -> Document:
    roster, roll = roster_for(session, state, worker), state.ledger.annex.roll
    is_current = roll.start_of(worker).token == token
    return {
        "is_current": is_current,
        "is_called": is_current and roll.is_calling(worker),
        "others": roster.others_training(worker),
        "calls": roll.calls,
        "answered": roll.last_answered,
        "leads": roster.leads(worker),
    }
