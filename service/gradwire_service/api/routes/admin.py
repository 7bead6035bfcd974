"""What only an admin may do. All else, an admin does as the owner would, under /owners/{name}/."""

from fastapi import APIRouter

from gradwire.protocol.errors import Forbidden
from gradwire_service.api import openapi, schemas
from gradwire_service.api.call import Call, SessionId, ThisCall
from gradwire_service.api.names import NO_NAME, unknown_name
from gradwire_service.api.replies import Reply, description, document
from gradwire_service.sessions import Move, SessionKey, listing, parse

router = APIRouter(tags=["Admin"])


@router.get(
    "/admin/sessions", **openapi.route(schemas.OwnedSessionPage, query=schemas.PagingOfOwners)
)
async def list_all_sessions(call: ThisCall) -> Reply:
    """List every owner's sessions, in order of owner and id.

    It needs an admin's token. A service without tokens allows it while no session has a name.
    """
    if _has_tokens(call):
        _require_admin(call, "list the sessions of all names")
    asked, owners = call.query(schemas.PagingOfOwners), await call.replica.journal.owners()
    if not call.caller.is_admin:
        await _require_no_names(call, owners)
        owners = [""]
    if asked.owner:
        owners = [owner for owner in owners if owner == _stored(asked.owner)]
    name, _, id = asked.after.partition("/")
    after = SessionKey(_stored(name), id)
    found = await listing.across(call.replica, owners, after, asked.limit + 1, asked.search)
    page = [{"owner": owner or NO_NAME, **summary} for owner, summary in found[: asked.limit]]
    following = "{owner}/{id}".format_map(page[-1]) if found[asked.limit :] else None
    return document({"sessions": page, "next": following})


@router.post(
    "/sessions/{id}/reassign",
    **openapi.route(schemas.Session, body=schemas.Reassignment, keyed=True),
)
async def reassign_session(call: ThisCall, id: SessionId) -> Reply:
    """Move a session to another name or id, with all that it has but its tokens.

    It needs an admin's token, and /owners/{name} before /v1 for the name that has the session now.
    Sending it again is safe, and finishes a move that was cut short.
    """
    _require_admin(call, "reassign a session")
    asked = parse(schemas.Reassignment, await call.json())
    if asked.owner not in (names := [*call.replica.quotas.by_name, NO_NAME]):
        raise unknown_name(asked.owner, names)
    target = call.replica.session(SessionKey(_stored(asked.owner), asked.id or id))
    key = call.request_key(asked.model_dump())
    shown = await Move(call.session(id), target, asked.created_at, call.reserve, key).run()
    call.moved_to = f"{asked.owner}/{target.key.id}"
    return await description(call, target, shown)


@router.get("/admin/names", **openapi.route(schemas.NameList))
async def list_names(call: ThisCall) -> Reply:
    """List the names that have a token. With tokens, this needs an admin's."""
    if _has_tokens(call):
        _require_admin(call, "list the names")
    return document({"names": sorted(call.replica.quotas.by_name)})


def _stored(name: str) -> str:
    return "" if name == NO_NAME else name


def _has_tokens(call: Call) -> bool:
    """Whether the service asks callers for tokens. Every name that has one has a `Quota`."""
    return bool(call.replica.quotas.by_name)


def _require_admin(call: Call, action: str) -> None:
    if not call.caller.is_admin:
        raise Forbidden(
            f"Only an admin may {action}. An admin's token is one whose entry in GRADWIRE_TOKENS "
            "or the token file reads name:secret admin."
        )


async def _require_no_names(call: Call, owners: list[str]) -> None:
    """Refuse if any session has a name. A list or a backup without those would look complete."""
    if await listing.across(call.replica, list(filter(None, owners)), SessionKey("", ""), 1, ""):
        raise Forbidden(
            "The store has sessions that belong to names, and this service has no tokens. To reach "
            "them, start it with GRADWIRE_TOKENS='name:secret admin', and send that secret."
        )
