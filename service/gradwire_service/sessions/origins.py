"""The three ways in which a session comes to be: created, imported or forked."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from gradwire.protocol import buffers
from gradwire.protocol.errors import Conflict, Invalid, NotFound, quoted
from gradwire.protocol.layout import Packed
from gradwire_service.sessions import changes, creation, views
from gradwire_service.sessions.checkpoints import Checkpoint
from gradwire_service.sessions.ledger import Ledger
from gradwire_service.sessions.registry import Registry
from gradwire_service.sessions.repeats import RequestKey
from gradwire_service.sessions.settings import Settings
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.state import State
from gradwire_service.sessions.tensors import PARAMS
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.views import Document
from gradwire_service.store import SessionKey


async def create(
    registry: Registry,
    key: SessionKey,
    setup: Setup,
    params: Packed | None,
    request: RequestKey | None,
) -> tuple[Document, bool]:
    """The session, and whether this request made it. It takes no memory before its first step."""
    existing = await registry.existing(key)
    if existing is None:
        setup.check_effects()
        await setup.load_kernels()
        state = State(
            setup, creation.newborn(setup, Ledger(has_params=params is not None), request)
        )
        sections = {PARAMS: buffers.as_bytes(params.values)} if params else {}
        if (existing := await registry.found(key, state, sections)) is None:
            return views.describe(key.id, state), True
    if first := existing.ledger.annex.repeats.first_reply(request):
        return views.describe(key.id, existing, first), True
    creation.check_joins(existing, setup)
    return views.describe(key.id, existing), False


async def restore(
    registry: Registry,
    key: SessionKey,
    checkpoint: Checkpoint,
    replace: bool,
    request: RequestKey | None,
) -> tuple[Document, bool]:
    """The session, and whether this request made it."""
    setup = checkpoint.setup
    with registry.in_flight.reserve(setup.state_bytes):
        if replace:
            with suppress(NotFound):
                return await changes.restore(registry.session(key), checkpoint, request)

        async def imported() -> State:
            await setup.load_kernels()
            state = await offload(setup.nbytes, checkpoint.state, setup)
            checkpoint.resume(state, state.ledger.step, state.ledger)
            return state

        advice = "Use another id, or add ?replace=true to restore over it."
        try:
            return await _adopt(registry, key, imported, request, advice), True
        except Conflict:
            if not replace:
                raise
        # Another request made the session while this one was reading the checkpoint.
        return await changes.restore(registry.session(key), checkpoint, request)


async def fork(
    registry: Registry,
    source: SessionKey,
    key: SessionKey,
    settings: Mapping[str, Any],
    request: RequestKey | None,
) -> Document:
    def changed_copy(state: State) -> State:
        setup, progress = changes.changed(state, settings, registry.limits)
        copy = state.copy()
        copy.tensors.reconfigure(setup)
        if state.setup.mode:
            copy.ledger.forget_workers()
        copy.setup, copy.ledger.progress = setup, progress
        copy.ledger.origin = _origin_of_fork(state, settings)
        return copy

    async def attempt(state: State) -> State:
        return await offload(state.setup.nbytes, changed_copy, state)

    async def forked() -> State:
        session = registry.session(source)
        held.enter_context(registry.in_flight.reserve((await session.current()).setup.state_bytes))
        return await session.read(attempt)

    with ExitStack() as held:
        return await _adopt(registry, key, forked, request, "Fork to another id.")


def _origin_of_fork(source: State, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The source's creation with the fork's changes, so that the source's script can join it."""
    with suppress(Invalid):  # The changes may fit only the settings of today.
        origin = Settings.read(source.ledger.origin).changed(settings)
        return source.setup.with_settings(origin).stored_settings
    return {}


async def _adopt(
    registry: Registry,
    key: SessionKey,
    make: Callable[[], Awaitable[State]],
    request: RequestKey | None,
    advice: str,
) -> Document:
    """A resend is answered before `make`, since its source may have changed or gone."""
    if (existing := await registry.existing(key)) is None:
        state = await make()
        creation.newborn(state.setup, state.ledger, request)
        if (existing := await registry.found(key, state, state.tensors.sections())) is None:
            return views.describe(key.id, state)
    if first := existing.ledger.annex.repeats.first_reply(request):
        return views.describe(key.id, existing, first)
    raise Conflict(f"The session {quoted(key.id)} exists. {advice}")
