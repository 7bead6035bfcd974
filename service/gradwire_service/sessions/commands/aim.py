"""Keeps a request that comes late from a later session of the same id."""

from typing import TypeVar

from msgspec.structs import replace

from gradwire.protocol.errors import NotFound, quoted
from gradwire_service.sessions.machine.commands import Command
from gradwire_service.sessions.replica import transaction
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.store import SessionKey

T = TypeVar("T")


def require_created_at(key: SessionKey, found: float, wanted: float | None) -> None:
    """Raise unless the session is the one that the request is for. A time of 0 means no session."""
    if wanted not in (None, found):
        now = f"The one that has this id now was created at {found!r}, and is unchanged."
        raise NotFound(
            f"There is no session {quoted(key.id)} that was created at {wanted!r}. "
            + (now if found else "Nothing was changed."),
            created_at=found,
        )


async def run(session: HotSession, command: Command[T], created_at: float | None) -> T:
    """Carry out a command. With `created_at`, only on the session that was made then."""
    if created_at is not None:
        command = replace(command, epoch=await _epoch_of(session, created_at))
    return await transaction.run(session, command)


async def _epoch_of(session: HotSession, created_at: float) -> str:
    """The command's commit checks the epoch, so a stale copy will do unless it disagrees."""
    ledger = (await transaction.current(session, allow_stale=True)).ledger
    if ledger.created_at != created_at:
        ledger = (await transaction.current(session)).ledger
        require_created_at(session.key, ledger.created_at, created_at)
    return ledger.epoch
