"""The routes that are open to a token for one session. Any that is not listed here is closed."""

import re
from functools import partial

from starlette.types import Message, Send

from gradwire.protocol.errors import Forbidden, quoted
from gradwire_service.api.call import Call
from gradwire_service.api.caller import Guest
from gradwire_service.sessions import HotSession, Proof, tokens

_SESSION = "/v1/sessions/(?P<id>[^/]+)"
_CATALOGUES = "GET /v1/(optimizers|schedules)"
_ROUTES = {
    "viewer": [_CATALOGUES, f"GET {_SESSION}(/params|/history|/shards/[^/]+)?"],
    "worker": [
        f"POST {_SESSION}/(step|roll)",
        f"PUT {_SESSION}/(parts|workers)/.+",
        f"GET {_SESSION}(/params|/roll|/(deltas|shards)/[^/]+)?",
        f"DELETE {_SESSION}/workers/.+",
        "POST /v1/sessions",  # The route itself lets a guest only join.
        _CATALOGUES,
    ],
}
_MATCHERS = {
    role: [re.compile(route, re.DOTALL).fullmatch for route in routes]
    for role, routes in _ROUTES.items()
}
_RIGHTS = {
    "viewer": "show it, and read its parameters and history",
    "worker": "join it, read its parameters, send gradients and leave",
}


async def admit(call: Call, claim: tokens.Claim, path: str, send: Send) -> Send:
    """Make the call's caller a `Guest`, or raise. Returns the `send` for its reply."""
    session, proof = call.replica.session(claim.key), claim.proof
    # A step is checked again at its commit, which saves a trip to the store here.
    is_step = call.method == "POST" and path.endswith("/step")
    token = await tokens.verify(session, proof, allow_stale=is_step)
    call.caller = Guest(claim.key.owner, proof=proof, session_id=claim.key.id, worker=token.worker)
    request = f"{'GET' if call.method == 'HEAD' else call.method} {path}"
    match = next(filter(None, (matches(request) for matches in _MATCHERS[token.role])), None)
    if not match or match.groupdict().get("id", claim.key.id) != claim.key.id:
        raise Forbidden(
            f"This is a {token.role}'s token for the session {quoted(claim.key.id)}. It can only "
            f"{_RIGHTS[token.role]}; {quoted(request)} needs the owner's token."
        )
    return partial(_send_if_still_valid, session, proof, send)


async def _send_if_still_valid(
    session: HotSession, proof: Proof, send: Send, message: Message
) -> None:
    """Check again before the reply, since the token may have ended while the request waited."""
    if "status" in message:
        await tokens.verify(session, proof, allow_stale=True)
    await send(message)
