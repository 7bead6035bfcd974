"""Tokens for one session. A token's text says where to look for the hash of its secret."""

import hashlib
import re
import secrets
import time
from typing import NamedTuple

from gradwire.protocol.errors import NotFound
from gradwire_service.sessions.commands import aim
from gradwire_service.sessions.config.creation import is_id
from gradwire_service.sessions.machine import commands
from gradwire_service.sessions.machine.decide import tokens
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.records.repeats import RequestKey
from gradwire_service.sessions.records.tokens import Proof, Token, TokenRole
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.transaction import current, run
from gradwire_service.store import SessionKey

# No name or id has a "~", which needs no escaping in a header, a URL or a shell.
_TEXT = re.compile(r"gw~([\w.-]{0,64})~([\w.-]+)~([0-9a-f]{16})~([0-9a-f]{48})", re.ASCII)

unknown = tokens.unknown


class Claim(NamedTuple):
    """What a token's text says, before anything has been checked."""

    key: SessionKey
    proof: Proof


def read(text: str) -> Claim | None:
    """None if the text does not have the form of a session's token."""
    if not ((match := _TEXT.fullmatch(text)) and is_id(match[2])):
        return None
    owner, session, id, secret = match.groups()
    return Claim(SessionKey(owner, session), Proof(id, _digest(secret)))


def without_secrets(text: str) -> str:
    """For a log, since a path may hold a whole token."""
    return _TEXT.sub(r"\3", text)


async def grant(
    session: HotSession,
    role: TokenRole,
    worker: str | None,
    ttl_seconds: float | None,
    key: RequestKey | None,
    created_at: float | None,
) -> Document:
    secret, limits = secrets.token_hex(24), session.replica.limits
    command = commands.GrantToken(
        _digest(secret), role, worker, ttl_seconds, limits=limits, key=key
    )
    shown = await aim.run(session, command, created_at)
    return {"token": "~".join(["gw", *session.key, shown["id"], secret]), **shown}


async def revoke(session: HotSession, id: str, key: RequestKey | None) -> None:
    """`id` may also be the whole token, which is all that someone who finds a leaked one has."""
    id = claim.proof.id if (claim := read(id)) else id
    await run(session, commands.RevokeToken(id, limits=session.replica.limits, key=key))


async def listed(session: HotSession) -> list[Document]:
    return tokens.listed((await current(session)).ledger, time.time())


async def verify(session: HotSession, proof: Proof, allow_stale: bool) -> Token:
    """With `allow_stale`, a revocation on another replica may have gone unheard.

    A refusal is always checked against the store, since a stale copy may lack the secret.
    """
    if session.copy and not (allow_stale and tokens.find(session.state.ledger, proof)):
        # Asking for the head takes no lock, so neither parts nor bad tokens queue among the steps.
        allow_stale = await session.replica.journal.head(session.key) == session.head
    try:
        state = await current(session, allow_stale)
    except NotFound:
        raise unknown() from None
    return tokens.require(state.ledger, proof, time.time())


def _digest(secret: str) -> str:
    """A fast hash will do, since the secret is 192 random bits."""
    return hashlib.sha256(secret.encode()).hexdigest()
