"""Deleting one session, and never a later one that has taken its id."""

from contextlib import suppress
from functools import partial

from gradwire.protocol.errors import Conflict, Invalid, NotFound
from gradwire.transport.effects import Operation
from gradwire.transport.link import Link
from gradwire.transport.messages import Request


def delete(link: Link, path: str, created_at: float, stamp: str | None = None) -> Operation[None]:
    """Delete the session that was made at `created_at`, unless it is gone already.

    A caller that has loaded a later session's parameters, as after `LostData`, has gone over to
    that session. Its `stamp` shows that, and then that session is the one to delete.
    """
    try:
        yield from link.resend(partial(_attempt, link, path, created_at))
    except NotFound as error:
        if stamp and "created_at" in error.facts:
            with suppress(NotFound, Conflict):
                later = yield from link.call("GET", path)
                if later["stamp"] == stamp:
                    yield from delete(link, path, later["created_at"])


def _attempt(link: Link, path: str, created_at: float, timeout_scale: float) -> Operation[None]:
    with suppress(Invalid):
        yield from link.send(
            Request("DELETE", f"{path}?created_at={created_at}", {}), timeout_scale
        )
        return
    # Release 0.1.0 refuses the query string, so look first.
    with suppress(Conflict):  # Delete an unreadable session too.
        reply = yield from link.send(Request("GET", path, {}), timeout_scale)
        if reply.json()["created_at"] != created_at:
            return
    yield from link.send(Request("DELETE", path, {}), timeout_scale)
