"""Writing a session's checkpoint."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradwire_service.sessions.commands import history, rounds
from gradwire_service.sessions.machine import checkpoints
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.replica.memory import Budget
from gradwire_service.sessions.replica.pages import EFFORT
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.spool import Spool
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.sessions.replica.transaction import read_once


class File(NamedTuple):
    pieces: list[memoryview]
    spool: Spool | None = None
    """Where most of them lie, if not in memory."""

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.pieces))

    def read(self) -> Iterable[memoryview]:
        return self.spool.read_out(self.pieces) if self.spool else self.pieces


class Exporter:
    def __init__(self, session: HotSession, reserve: Callable[[int], object]) -> None:
        self._reserve, self._slices = reserve, session.replica.shards.coordinator(session)

    async def write(self, state: State, past: History | None, with_identity: bool = False) -> File:
        """For an action of a transaction. A sharded session's file goes through the disk."""
        effort = EFFORT * past.size if past else 0
        if not state.setup.is_sharded:
            nbytes = sum(each.nbytes for each in state.tensors.stored_arrays().values())
            self._reserve(nbytes)
            effort = max(effort, nbytes, state.setup.nbytes)
            return File(await offload(effort, checkpoints.write, state, past, with_identity))
        spool = Spool()
        await self._slices.visit(state, (assembly := checkpoints.Assembly(spool.write_at)).add)
        effort = max(effort, len(stored := spool.view()))
        return File(await offload(effort, assembly.file, state, past, stored, with_identity), spool)


async def export(
    session: HotSession,
    with_history: bool,
    reserve: Callable[[int], object],
    with_identity: bool = False,
) -> File:
    async def look(state: State) -> File:
        budget.start_again()
        past = await history.whole(session, budget.take) if with_history else None
        return await exporter.write(state, past, with_identity)

    await rounds.close_if_overdue(session)
    exporter = Exporter(session, (budget := Budget(reserve)).take)
    return await read_once(session, look)
