"""A sync round's deltas, a part at a time, so that they come down while gradients still go up."""

import time

from gradwire.protocol.layout import Selection
from gradwire_service.sessions.commands.step import Request
from gradwire_service.sessions.config.fields import RoundPartFields
from gradwire_service.sessions.machine.commands import Wait
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.sessions.replica.transaction import Transaction
from gradwire_service.sessions.replica.uploads import PartPreview, hear_of_step


async def read_round_part(
    session: HotSession, fields: RoundPartFields, selection: Selection, index: int, request: Request
) -> PartPreview | None:
    """Wait until every worker's part is in, or the round has closed. This changes nothing.

    None means that this part is not to be had, and the step's own reply must be used.
    """
    start, began = index * fields.part_size, time.monotonic()
    stop = min(start + fields.part_size, selection.size)

    async def look(state: State) -> PartPreview | Wait | None:
        ledger, workers = state.ledger, state.setup.settings.workers
        if state.setup.duplex != "round" or not workers or state.setup.wiring.has_seams(selection):
            return None
        if ledger.step != fields.step:
            deltas = state.tensors.deltas if ledger.step == fields.step + 1 else None
            if deltas and deltas.packed.selection.same_as(selection):
                return PartPreview(deltas, start, stop, ledger.stamp)
            return None
        forecast = session.arriving.forecast(state, start, stop, session.now().steady)
        if forecast and forecast.sum.vector.packed.selection.same_as(selection):
            nbytes = state.setup.sizes.per_round * 4 * (stop - start)
            if deltas := await offload(nbytes, forecast.work_out, start, stop):
                return PartPreview(deltas, start, stop, forecast.basis)
        seconds = workers.timeout_seconds + workers.grace - (time.monotonic() - began)
        return Wait(seconds) if seconds > 0 and request.is_connected else None

    await hear_of_step(session, fields.step)
    while isinstance(found := await Transaction(session).run_at_head(look, allow_stale=True), Wait):
        await session.wait(found.seconds, for_parts=True)
    return found
