"""Tokens for one session: giving them out, revoking them, and knowing them again."""

import hashlib

from msgspec.structs import replace

from gradwire.protocol.errors import Conflict, Invalid, NotFound, TooLarge, Unauthorized, quoted
from gradwire_service.sessions.machine.commands import (
    Answer,
    Commit,
    Decision,
    GrantToken,
    Now,
    RevokeToken,
)
from gradwire_service.sessions.machine.decide.edits import at
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records import events
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.tokens import Proof, Token

MOST_TOKENS = 10_000
_DIGESTS_KEPT = 32


def grant(state: State, command: GrantToken, now: Now) -> Decision:
    ledger, key, ttl = state.ledger, command.key, command.ttl_seconds
    if command.worker is not None and not state.setup.mode:
        raise Invalid(
            "This session has no workers, so it takes all its callers for one, and a token's "
            "worker would bind nothing. Create it with workers, or leave worker out."
        )
    # A resend gets the same id, so that one revocation ends every secret that was given out.
    seed = f"{ledger.epoch} {key.key if key else command.digest}"
    id = hashlib.sha256(seed.encode()).hexdigest()[:16]
    is_resend, token = ledger.repeats.first_reply(key), ledger.tokens.get(id)
    if is_resend and token and token.is_live(now.wall):
        token = replace(token, digests=(*token.digests[1 - _DIGESTS_KEPT :], command.digest))
    elif is_resend or (token and token.is_live(now.wall)):
        raise Conflict("This Idempotency-Key was for an earlier token. Use a new key.")
    else:
        command.limits.check("max_name_length", len(command.worker or ""), "The worker's name")
        _check_count(ledger, now.wall)
        expires_at = ttl and now.wall + ttl
        token = Token(command.role, (command.digest,), now.wall, expires_at, command.worker)
    event = events.Granted(id, token, **at(state, now, None if is_resend else key))
    return Commit(event, reply=lambda _: _shown(id, event.token))


def revoke(state: State, command: RevokeToken, now: Now) -> Decision:
    if state.ledger.repeats.first_reply(command.key):
        return Answer(lambda: None)
    if command.id not in state.ledger.tokens:
        raise NotFound(f"This session has no token with the id {quoted(command.id[:16])}.")
    event = events.Revoked(command.id, **at(state, now, command.key))
    return Commit(event, wake=True, reply=lambda _: None)


def listed(ledger: Ledger, now: float) -> list[Document]:
    return [_shown(id, token) for id, token in ledger.tokens.items() if token.is_live(now)]


def find(ledger: Ledger, proof: Proof) -> Token | None:
    """The token that has this secret, even if it has expired."""
    token = ledger.tokens.get(proof.id)
    return token if token and proof.digest in token.digests else None


def require(ledger: Ledger, proof: Proof, now: float) -> Token:
    if (token := find(ledger, proof)) is None:
        raise unknown()
    if not token.is_live(now):
        raise Unauthorized("This token has expired. Ask the session's owner for a new one.")
    return token


def unknown() -> Unauthorized:
    """The same for every cause, so that a made-up token learns nothing of what exists."""
    return Unauthorized(
        "This token is not known. It may have expired or been revoked, or its session may be "
        "gone. Ask the session's owner for a new one."
    )


def _check_count(ledger: Ledger, now: float) -> None:
    if sum(token.is_live(now) for token in ledger.tokens.values()) >= MOST_TOKENS:
        raise TooLarge(
            f"A session may have {MOST_TOKENS:,} tokens. Revoke some, or give them a ttl_seconds.",
            limit="tokens",
        )


def _shown(id: str, token: Token) -> Document:
    fields = "role", "worker", "created_at", "expires_at"
    return {"id": id} | {name: getattr(token, name) for name in fields}
