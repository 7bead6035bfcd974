"""The three ways in which a session comes to be: created, imported or forked."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, cast

from gradwire.protocol.errors import Conflict, LostData, NotFound, quoted
from gradwire.protocol.layout import Packed
from gradwire_service.sessions.commands import edit, history, rounds
from gradwire_service.sessions.commands.aim import require_created_at
from gradwire_service.sessions.commands.export import Exporter
from gradwire_service.sessions.machine import lifecycle, views
from gradwire_service.sessions.machine.checkpoints import Checkpoint
from gradwire_service.sessions.machine.commands import Restore
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import PARAMS
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records.full_history import History
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.repeats import RequestKey
from gradwire_service.sessions.replica.memory import Budget
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.sessions.replica.pages import EFFORT, paged
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.spool import Spool
from gradwire_service.sessions.replica.threads import load_kernels, offload
from gradwire_service.sessions.replica.transaction import Transaction, current, read_once


async def create(
    session: HotSession, setup: Setup, params: Packed | None, key: RequestKey | None
) -> tuple[Document, bool]:
    """The session, and whether this request made it. It takes no memory before its first step."""

    async def make() -> tuple[State, History]:
        setup.check_effects()
        if params and setup.bounding:
            await offload(setup.layout.nbytes, setup.bounding.require_inside, params.values)
        await load_kernels(setup)
        return State(setup, Ledger(has_params=params is not None)), History()

    shown, existing = await _start(session, make, key, params)
    if existing:
        lifecycle.check_joins(existing, setup)
        if not lifecycle.has_tags(existing, tags := setup.settings.tags):
            shown = await edit.patch(session, {"tags": tags}, False, None)
    return shown, not existing


async def join(session: HotSession, setup: Setup) -> Document:
    """`create` for a guest, which changes nothing. A session's tags and life are its owner's."""
    state = await current(session)
    lifecycle.check_joins(state, setup, ignored=("tags", "ttl_seconds"))
    return views.describe(state, session.now().steady)


async def restore(
    session: HotSession,
    checkpoint: Checkpoint,
    replace: bool,
    key: RequestKey | None,
    with_identity: bool = False,
    created_at: float | None = None,
) -> tuple[Document, bool]:
    """The session, and whether this request made it. `created_at` is of the one to replace."""
    replica = session.replica
    with replica.in_flight.reserve(checkpoint.nbytes):
        await load_kernels(checkpoint.setup)
        if replace:
            try:
                return await _restore_over(session, checkpoint, key, created_at)
            except NotFound as error:
                if "created_at" in error.facts:
                    raise
            require_created_at(session.key, 0.0, created_at)
        make = partial(offload, checkpoint.nbytes, lifecycle.imported, checkpoint, with_identity)
        shown, existing = await _start(session, make, key, with_identity=with_identity)
        if existing and replace:  # Another request made it while this one read the checkpoint.
            return await _restore_over(session, checkpoint, key, created_at)
    if existing:
        raise _taken(session, "Use another id, or add ?replace=true to restore over it.")
    return shown, True


async def shards_for_restore(session: HotSession, asked: int | None) -> int | None:
    """A restore over a session keeps its slices."""
    if (live := await session.replica.existing(session.key)) is None:
        return asked
    if asked not in (None, shards := live.setup.settings.shards):
        raise Conflict(
            f"This session has shards: {shards}, which a restore over it keeps. Leave shards out, "
            "or restore under a new id."
        )
    return shards


async def fork(
    source: HotSession, session: HotSession, changes: Mapping[str, Any], key: RequestKey | None
) -> Document:
    replica = session.replica

    def reserve(nbytes: int) -> None:
        held.enter_context(replica.in_flight.reserve(nbytes))

    async def copy(state: State) -> tuple[State, History]:
        forked = await offload(state.setup.nbytes, lifecycle.forked, state, changes, replica.limits)
        return forked, await history.whole(source, reserve)

    async def copy_through_file(state: State) -> tuple[State, History]:
        """A file has no slices, so the fork may have any others."""
        without = state._replace(loaded=None)
        forked = lifecycle.fork_without_tensors(without, changes, replica.limits)
        budget.start_again()
        budget.take(forked.setup.state_bytes)
        file = await exporter.write(state, None)
        spool, limits = Spool(), replica.limits
        await offload(file.nbytes, spool.append, file.read())
        checkpoint = Checkpoint(spool.view(), limits, after_reading=spool.release_memory)
        forked = await offload(file.nbytes, lifecycle.forked_through, without, forked, checkpoint)
        return forked, await history.whole(source, budget.take)

    async def make() -> tuple[State, History]:
        await rounds.close_if_overdue(source)
        setup = (await current(source)).setup
        if setup.is_sharded or setup.settings.changed(_only_shards(changes)).shards > 1:
            return await read_once(source, copy_through_file)
        reserve(setup.state_bytes)
        return await read_once(source, copy)

    exporter = Exporter(source, (budget := Budget(reserve)).take)
    with ExitStack() as held:
        shown, existing = await _start(session, make, key)
    if existing:
        raise _taken(session, "Fork to another id.")
    return shown


async def _restore_over(
    session: HotSession, checkpoint: Checkpoint, key: RequestKey | None, created_at: float | None
) -> tuple[Document, bool]:
    replica, transaction = session.replica, Transaction(session)

    async def action(state: State) -> tuple[Document, bool]:
        if not (key and state.ledger.repeats.knows(key)):  # This request may have made it.
            require_created_at(session.key, state.ledger.created_at, created_at)
        await session.appender.snapshot_written()  # It may replace pages that the restore keeps.
        with ExitStack() as held:
            live = History()
            if checkpoint.needs_live_history:
                with suppress(LostData):  # A restore is the way out of that.
                    reserve = replica.in_flight.reserve
                    live = await history.whole(session, lambda n: held.enter_context(reserve(n)))
            command = Restore(checkpoint, live, limits=replica.limits, key=key)
            return cast(tuple[Document, bool], await transaction.carry_out(command, state))

    return await transaction.run_at_head(action)


async def _start(
    session: HotSession,
    make: Callable[[], Awaitable[tuple[State, History]]],
    key: RequestKey | None,
    params: Packed | None = None,
    with_identity: bool = False,
) -> tuple[Document, State | None]:
    """The session's description, and its state if some other request made it.

    A resend is answered before `make`, since its source may have changed or gone.
    """
    replica = session.replica
    if (existing := await replica.existing(session.key)) is None:
        state, past = await make()
        pages = await offload(EFFORT * past.size, paged, past)
        as_session = lifecycle.as_same_session if with_identity else lifecycle.as_new_session
        state = as_session(state, unique_name(), now := time.time(), key)
        arrays = state.loaded.stored_arrays() if state.loaded else {}
        arrays |= {PARAMS: params.values} if params else {}
        if (existing := await replica.create(session.key, state, arrays, pages)) is None:
            return views.describe(state, now), None
    first = existing.ledger.repeats.first_reply(key)
    return views.describe(existing, session.now().steady, first), None if first else existing


def _only_shards(changes: Mapping[str, Any]) -> dict[str, Any]:
    return {"shards": changes["shards"]} if "shards" in changes else {}


def _taken(session: HotSession, advice: str) -> Conflict:
    return Conflict(f"The session {quoted(session.key.id)} exists. {advice}")
