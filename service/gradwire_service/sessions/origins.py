"""The three ways in which a session comes to be: created, imported or forked."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gradwire.protocol import buffers
from gradwire.protocol.errors import Conflict, NotFound, quoted
from gradwire.protocol.layout import Packed
from gradwire_service.sessions import changes, creation, views
from gradwire_service.sessions.checkpoints import Checkpoint
from gradwire_service.sessions.ledger import Ledger
from gradwire_service.sessions.registry import Registry
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.state import State
from gradwire_service.sessions.tensors import PARAMS
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.views import Document
from gradwire_service.store import SessionKey


async def create(
    registry: Registry, key: SessionKey, setup: Setup, params: Packed | None
) -> tuple[Document, bool]:
    """The session, and whether it is new. It takes no memory here before its first step."""
    state = State(setup, creation.newborn(setup, Ledger(has_params=params is not None)))
    await setup.load_kernels()
    existing = await registry.found(
        key, state, {PARAMS: buffers.as_bytes(params.values)} if params else {}
    )
    if existing:
        creation.check_joins(existing, setup)
    return views.describe(key.id, existing or state), existing is None


async def restore(
    registry: Registry,
    key: SessionKey,
    checkpoint: Checkpoint,
    replace: bool,
    request_key: str | None,
) -> tuple[Document, bool]:
    if replace:
        with suppress(NotFound):
            return await changes.restore(registry.session(key), checkpoint, request_key), False
    await (setup := checkpoint.setup).load_kernels()
    with registry.in_flight.reserve(setup.nbytes):
        state = await offload(setup.nbytes, checkpoint.state, setup)
        advice = "Use another id, or add ?replace=true to restore over it."
        return await _adopt(registry, key, state, request_key, advice), True


async def fork(
    registry: Registry,
    source: SessionKey,
    key: SessionKey,
    settings: Mapping[str, Any],
    request_key: str | None,
) -> Document:
    def forked(state: State) -> State:
        setup, progress = changes.changed(state, settings, registry.limits)
        copy = state.copy()
        copy.tensors.reconfigure(setup)
        if state.setup.mode:
            copy.ledger.forget_workers()
        copy.setup, copy.ledger.progress = setup, progress
        return copy

    async def attempt(state: State) -> State:
        return await offload(state.setup.nbytes, forked, state)

    session = registry.session(source)
    with registry.in_flight.reserve((await session.current()).setup.nbytes):
        state = await session.transact(attempt, trust=True)
        return await _adopt(registry, key, state, request_key, "Fork to another id.")


async def _adopt(
    registry: Registry, key: SessionKey, state: State, request_key: str | None, advice: str
) -> Document:
    creation.newborn(state.setup, state.ledger, request_key)
    if state.setup.mode:
        state.ledger.forget_workers()
    existing = await registry.found(key, state, state.tensors.sections())
    if existing and request_key not in existing.ledger.keys:
        raise Conflict(f"The session {quoted(key.id)} exists. {advice}")
    return views.describe(key.id, existing or state)
