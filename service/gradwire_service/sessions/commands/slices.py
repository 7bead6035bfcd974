"""Requests that are about one slice of a sharded session."""

from collections.abc import Callable

from gradwire.protocol.errors import Invalid
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.config.fields import RawFields, SliceFields
from gradwire_service.sessions.machine import views
from gradwire_service.sessions.machine.shards.setups import ShardedSetup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.shards.slice_session import SliceSession
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.sessions.replica.transaction import Transaction


def slice_of(session: HotSession, state: State, shard: int) -> SliceSession:
    if not isinstance(setup := state.setup, ShardedSetup):
        raise Invalid("This session has no shards. Leave shard out.")
    if shard not in setup.shards:
        raise Invalid(f"There is no shard {shard}: they count from 0 to {setup.shards[-1]}.")
    return session.replica.shards.slice_of(session.key, state, shard)


def may_be_recreated(session: HotSession, state: State, fields: RawFields) -> bool:
    """Whether a part may be for a later session of this id than `state`, which can be stale.

    The commit is made elsewhere, so nothing else would tell this replica, however often it failed.
    """
    if fields.shard is None:
        return False
    if not isinstance(setup := state.setup, ShardedSetup) or fields.shard not in setup.shards:
        return True
    own = session.replica.shards.slice_of(session.key, state, fields.shard)
    if not (own.copy and fields.stamp):
        return True
    ledger = own.state.ledger
    # A caller that is ahead of the slice makes it read the store in any case.
    return (fields.step or 0) <= ledger.step and ledger.step_of(fields.stamp) is None


async def read(
    session: SliceSession, fields: SliceFields, reserve: Callable[[int], object]
) -> tuple[Vector, Document] | None:
    """The slice's deltas or parameters at a stamp, or else now. None if they are not to be had."""
    if fields.of == "params" and (kept := session.kept_params.get(fields.stamp or "")):
        return kept, {"stamp": fields.stamp}

    async def look(state: State) -> tuple[Vector, Document] | None:
        ledger, nbytes = state.ledger, state.setup.layout.nbytes
        if fields.stamp not in (None, ledger.stamp):
            return None
        position = {"step": ledger.step, "stamp": ledger.stamp} | views.replacement(state)
        if fields.of == "deltas" or not ledger.has_params:
            deltas = state.tensors.deltas if fields.of == "deltas" else None
            return deltas and (deltas, position)
        reserve(nbytes)
        return await offload(nbytes, state.tensors.copy_params), position

    session.is_behind |= not (session.copy and session.state.ledger.stamp == fields.stamp)
    return await Transaction(session).run_at_head(look, allow_stale=True)
