"""Reading a session's history."""

from collections.abc import Callable

from gradwire_service.sessions.commands import rounds
from gradwire_service.sessions.machine import curves
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.replica.archive import Fetched
from gradwire_service.sessions.replica.pages import EFFORT
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.sessions.replica.transaction import read_once

# Measured with tracemalloc: a point while it is unpacked, while it is packed again, and in a reply.
_UNPACKED_BYTES, _REPACKED_BYTES, _SHOWN_BYTES = 192, 384, 640


async def read(
    session: HotSession, first: int, last: int, most: int, reserve: Callable[[int], object]
) -> Document:
    """From step `first` to `last`, with up to `most` points of each series."""

    async def look(state: State) -> tuple[Fetched, int]:
        return await session.archive().fetch(first, last), 2 + len(state.ledger.named_metrics)

    await rounds.close_if_overdue(session)
    fetched, series = await read_once(session, look, tensors=False)
    reserve(_UNPACKED_BYTES * fetched.size + _SHOWN_BYTES * min(fetched.size, most * series))
    history = await fetched.unpack()
    return await offload(4 * EFFORT * history.size, curves.read, history, first, last, most)


async def whole(session: HotSession, reserve: Callable[[int], object]) -> History:
    """For an action of a transaction."""
    fetched = await session.archive().fetch()
    reserve(_REPACKED_BYTES * fetched.size)
    return await fetched.unpack()
