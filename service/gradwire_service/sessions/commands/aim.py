"""Keeps a request that comes late from a later session of the same id."""

from gradwire.protocol.errors import NotFound, quoted
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.transaction import current
from gradwire_service.store import SessionKey


def require_created_at(key: SessionKey, found: float, wanted: float | None) -> None:
    """Either is 0 for no session."""
    if wanted not in (None, found):
        now = f"The one that has this id now was created at {found!r}, and is unchanged."
        raise NotFound(
            f"There is no session {quoted(key.id)} that was created at {wanted!r}. "
            + (now if found else "Nothing was changed."),
            created_at=found,
        )


async def epoch_of(session: HotSession, created_at: float | None) -> str | None:
    """For a command. Its commit checks the epoch, so a stale copy will do unless it disagrees."""
    if created_at is None:
        return None
    if (ledger := (await current(session, allow_stale=True)).ledger).created_at != created_at:
        ledger = (await current(session)).ledger
        require_created_at(session.key, ledger.created_at, created_at)
    return ledger.epoch
