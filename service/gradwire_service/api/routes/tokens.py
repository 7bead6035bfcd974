"""Tokens for one session, which its owner gives to workers and viewers."""

from fastapi import APIRouter

from gradwire.protocol.errors import Conflict, Invalid, quoted
from gradwire_service.api import aim, openapi, schemas
from gradwire_service.api.call import SessionId, ThisCall
from gradwire_service.api.replies import Reply, document
from gradwire_service.sessions import parse, tokens

router = APIRouter(tags=["Tokens"])


@router.post(
    "/sessions/{id}/tokens",
    **openapi.route(schemas.NewToken, 201, body=schemas.TokenRequest, keyed=True, aimed=True),
)
async def create_token(call: ThisCall, id: SessionId) -> Reply:
    """Make a token for this session alone. Only its hash is stored, so keep the reply."""
    session, asked = call.session(id), parse(schemas.TokenRequest, await call.json())
    if asked.role == "viewer" and asked.worker is not None:
        raise Invalid("Only a worker's token can be bound to a name. Leave worker out.")
    if not call.caller.name:
        raise Conflict(
            "This service asks for no token, so one would limit nobody. Set GRADWIRE_TOKENS first."
        )
    if call.owner and call.owner not in call.replica.quotas.by_name:
        raise Conflict(
            f"The name {quoted(call.owner)} has no token of its own, so none for its sessions "
            "would work. Reassign the session first."
        )
    key = call.request_key(asked.model_dump())
    shown = await tokens.grant(
        session, asked.role, asked.worker, asked.ttl_seconds, key, aim.created_at(call)
    )
    reply = document(shown, 201)
    reply.raw_headers.append((b"cache-control", b"no-store"))
    return reply


@router.get("/sessions/{id}/tokens", **openapi.route(schemas.TokenList))
async def list_tokens(call: ThisCall, id: SessionId) -> Reply:
    """The session's tokens that still work, oldest first, without their secrets."""
    reply = document({"tokens": await tokens.listed(call.session(id))})
    call.hold_reply(reply.length)
    return reply


@router.delete("/sessions/{id}/tokens/{token}", **openapi.route(None, 204, keyed=True))
async def revoke_token(call: ThisCall, id: SessionId, token: str) -> Reply:
    """Revoke a token by its `id`, on every replica at once."""
    await tokens.revoke(call.session(id), token, call.request_key(token))
    return Reply(204)
