"""Changes to a session that exists, apart from steps."""

from collections.abc import Mapping
from typing import Any

from gradwire.protocol.layout import Packed
from gradwire_service.sessions.commands import aim
from gradwire_service.sessions.machine import commands
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records.repeats import RequestKey
from gradwire_service.sessions.records.team import RollAction
from gradwire_service.sessions.records.tokens import Proof
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.transaction import run


async def patch(
    session: HotSession,
    changes: Mapping[str, Any],
    is_dry_run: bool,
    key: RequestKey | None,
    created_at: float | None = None,
) -> Document:
    command = commands.Patch(changes, is_dry_run, limits=session.replica.limits, key=key)
    return await aim.run(session, command, created_at)


async def measure(
    session: HotSession,
    name: str | None,
    value: float,
    report: int | None,
    key: RequestKey | None,
    created_at: float | None = None,
) -> Document:
    command = commands.Measure(value, report, name, limits=session.replica.limits, key=key)
    return await aim.run(session, command, created_at)


async def replace_params(
    session: HotSession, epoch: str, params: Packed, initial: bool, key: RequestKey | None
) -> Document:
    limits = session.replica.limits
    async with session.payload() as payload:
        command = commands.ReplaceParams(params, initial, limits=limits, key=key, epoch=epoch)
        return await run(session, command, payload)


async def join(
    session: HotSession,
    worker: str,
    key: RequestKey | None,
    proof: Proof | None,
    created_at: float | None,
) -> None:
    command = commands.Join(worker, limits=session.replica.limits, key=key, proof=proof)
    await aim.run(session, command, created_at)


async def leave(
    session: HotSession,
    worker: str,
    key: RequestKey | None,
    proof: Proof | None,
    created_at: float | None,
) -> None:
    command = commands.Leave(worker, limits=session.replica.limits, key=key, proof=proof)
    await aim.run(session, command, created_at)


async def act_in_roll(
    session: HotSession,
    action: RollAction,
    key: RequestKey | None,
    proof: Proof | None,
    created_at: float | None,
) -> Document:
    command = commands.ActInRoll(action, limits=session.replica.limits, key=key, proof=proof)
    return await aim.run(session, command, created_at)
