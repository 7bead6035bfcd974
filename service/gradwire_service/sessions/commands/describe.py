"""Questions about sessions. None of them changes anything."""

import asyncio
from collections.abc import Callable

from gradwire.protocol.errors import Conflict
from gradwire.protocol.layout import Packed
from gradwire_service.sessions.arrays import slicing
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.commands import rounds
from gradwire_service.sessions.machine import views
from gradwire_service.sessions.machine.decide import require_epoch, team
from gradwire_service.sessions.machine.points import POINTS
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records.team import Start
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.sessions.replica.transaction import current, read_once
from gradwire_service.store import Traffic

_POLL_SECONDS, _POLLS = 0.25, 80


async def show(session: HotSession) -> Document:
    await rounds.close_if_overdue(session)
    return views.describe(await current(session), session.now().steady)


async def with_traffic(session: HotSession, shown: Document) -> Document:
    """The store counts that apart from the journal, since reads and replies commit nothing."""
    if shown.get("privacy"):  # A body's length tells of its gradient: zeros are short in JSON.
        return shown | dict.fromkeys(Traffic._fields)
    traffic = Traffic()
    if session.copy:  # A session that was only just made has no copy, and no traffic.
        traffic = await session.replica.traffic.total((session.key, session.state.ledger.epoch))
    return shown | traffic._asdict()


async def raise_if_recreated(session: HotSession, state: State) -> None:
    """A request that does not fit `state` may fit a later session of the same id."""
    require_epoch(await current(session), state.ledger.epoch)


async def params(
    session: HotSession, view: str, make_room: Callable[[Setup], None]
) -> tuple[Vector, Document, str]:
    """The parameters, the reply's other fields, and the session's epoch."""

    async def look(state: State) -> tuple[Vector, Document, str]:
        layout, ledger = state.setup.layout, state.ledger
        if not ledger.has_params:
            raise Conflict("This session has only the shapes of its tensors. PUT its params first.")
        if ledger.epoch not in has_room:  # This runs again if other replicas keep stepping.
            make_room(state.setup)
            has_room.add(ledger.epoch)
        position = {"step": ledger.step, "stamp": ledger.stamp} | views.replacement(state)
        if state.setup.is_sharded:
            slices = await coordinator.values(state, view)
            return await offload(layout.nbytes, slicing.joined, slices), position, ledger.epoch
        values, notes = await offload(layout.nbytes, POINTS[view], state)
        return Vector(Packed(layout.everything, values)), position | notes, ledger.epoch

    await rounds.close_if_overdue(session)
    coordinator, has_room = session.replica.shards.coordinator(session), set[str]()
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
