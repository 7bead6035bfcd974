"""Deleting a session, so that a request which comes late spares a later session of that id."""

from contextlib import suppress

from gradwire.protocol.errors import NotFound, Unavailable
from gradwire_service.sessions.commands.aim import require_created_at
from gradwire_service.sessions.commands.listing import read_summary
from gradwire_service.sessions.replica.hot_copy import no_session
from gradwire_service.sessions.replica.replica import Replica
from gradwire_service.sessions.replica.session import MOST_ATTEMPTS
from gradwire_service.store import SessionKey


async def delete(replica: Replica, key: SessionKey, created_at: float | None) -> None:
    """With `created_at`, only the session that was made then. It need not be readable.

    The store deletes it only if its journal still has the commit whose summary was checked. Steps
    leave that commit there, and only a snapshot drops it, so a busy session seldom takes two tries.
    """
    if created_at is None:
        return await replica.delete(key)
    for _ in range(MOST_ATTEMPTS):
        if (latest := await replica.journal.latest(key)) is None:
            raise no_session(key)
        if found := read_summary(latest.summary)["created_at"]:  # Else the summary is damaged.
            require_created_at(key, found, created_at)
        with suppress(NotFound):
            return await replica.delete(key, latest.commit, latest.number)
    raise Unavailable("Other replicas kept changing this session. Send the request again.")
