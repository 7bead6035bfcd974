"""Questions about sessions. None of them changes anything."""

import asyncio
from collections.abc import Callable

import msgspec

from gradwire.protocol.errors import Conflict
from gradwire.protocol.layout import Packed
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.commands import rounds
from gradwire_service.sessions.machine import checkpoints, views
from gradwire_service.sessions.machine.decide import require_epoch, team
from gradwire_service.sessions.machine.points import POINTS
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records.team import Start
from gradwire_service.sessions.replica.replica import Replica
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.sessions.replica.transaction import current, read_once

_POLL_SECONDS, _POLLS = 0.25, 80


async def page(replica: Replica, owner: str, after: str, limit: int) -> Document:
    found = await replica.journal.summaries(owner, after, limit + 1)
    sessions = [{"id": id, **msgspec.json.decode(summary)} for id, summary in found[:limit]]
    return {"sessions": sessions, "next": found[limit - 1][0] if len(found) > limit else None}


async def show(session: HotSession) -> Document:
    await rounds.close_if_overdue(session)
    return views.describe(await current(session), session.now().steady)


async def history(session: HotSession) -> list[Document]:
    await rounds.close_if_overdue(session)
    return views.points(await current(session))


async def raise_if_recreated(session: HotSession, state: State) -> None:
    """A request that does not fit `state` may fit a later session of the same id."""
    require_epoch(await current(session), state.ledger.epoch)


async def params(
    session: HotSession, view: str, make_room: Callable[[Setup], None]
) -> tuple[Vector, Document]:
    async def look(state: State) -> tuple[Vector, Document]:
        layout, ledger = state.setup.layout, state.ledger
        if not ledger.has_params:
            raise Conflict("This session has only the shapes of its tensors. PUT its params first.")
        make_room(state.setup)
        values, notes = await offload(layout.nbytes, POINTS[view], state)
        position = {"step": ledger.step, "stamp": ledger.stamp} | views.replacement(state)
        return Vector(Packed(layout.everything, values)), position | notes

    await rounds.close_if_overdue(session)
    return await read_once(session, look)


async def export(session: HotSession, reserve: Callable[[int], object]) -> list[memoryview]:
    async def look(state: State) -> list[memoryview]:
        reserve(nbytes := sum(each.nbytes for each in state.tensors.stored_arrays().values()))
        return await offload(max(nbytes, state.setup.nbytes), checkpoints.write, state)

    await rounds.close_if_overdue(session)
    return await read_once(session, look)


async def show_roll(session: HotSession, worker: str, token: str, wait: bool) -> Document:
    """With `wait`, return once the worker is called or replaced, or after 20 seconds."""
    state = await current(session)
    for _ in range(_POLLS * wait):
        roll = state.ledger.roll
        if roll.starts.get(worker, Start()).token != token or roll.is_calling(worker):
            break
        # This polls, since waking every listener at every commit would slow each round down.
        await asyncio.sleep(_POLL_SECONDS)
        await session.wait(0)
        state = await current(session, allow_stale=True)
    return team.show_roll(state, worker, token, session.replica.limits, session.now())
