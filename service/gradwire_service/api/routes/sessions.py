"""Making, showing, changing and deleting sessions."""

import hashlib
from typing import Any

from fastapi import APIRouter
from starlette.convertors import PathConvertor, register_url_convertor

from gradwire.protocol import media
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Packed, Rows
from gradwire_service.api import aim, openapi, schemas
from gradwire_service.api.call import Call, SessionId, ThisCall
from gradwire_service.api.encodings import ENCODINGS
from gradwire_service.api.encodings.json import read_named
from gradwire_service.api.replies import Reply, description, document
from gradwire_service.api.weights_file import Creation, read_creation
from gradwire_service.sessions import (
    Limits,
    RequestKey,
    RollAction,
    Setup,
    creation,
    current,
    deleting,
    describe,
    edit,
    lifecycle,
    listing,
    offload,
    parse,
    read_setup,
    whole,
)


class _AnyName(PathConvertor):
    regex = "(?s:.+)"  # Starlette's own stops at a line break.


register_url_convertor("name", _AnyName())
router = APIRouter(tags=["Sessions"])


@router.post(
    "/sessions",
    **openapi.route(
        schemas.Session,
        201,
        also=200,
        body=schemas.Creation,
        query=schemas.WeightsFile,
        binary="body",
        keyed=True,
    ),
)
async def create_session(call: ThisCall) -> Reply:
    """Create a session (201). The same `id`, shapes and settings again joins it (200).

    A binary body is a safetensors file of weights, with the settings in the query string.
    """
    is_json = call.encoding(*ENCODINGS) == media.JSON
    name, setup, params, request = await (_from_json if is_json else read_creation)(call)
    session = call.session(_new_id(name, request, call.owner))
    call.caller.check_creation(session.key.id)
    if call.proof:
        return await description(call, session, await lifecycle.join(session, setup))
    await call.check_owner(session)
    shown, is_new = await lifecycle.create(session, setup, params, request)
    return await description(call, session, shown, 201 if is_new else 200)


@router.get("/sessions", **openapi.route(schemas.SessionPage, query=schemas.Paging))
async def list_sessions(call: ThisCall) -> Reply:
    """List sessions in order of id."""
    asked = call.query(schemas.Paging)
    page = await listing.page(call.replica, call.owner, asked.after, asked.limit, asked.search)
    return document(page)


@router.get("/sessions/{id}", **openapi.route(schemas.Session))
async def show_session(call: ThisCall, id: SessionId) -> Reply:
    """Show a session's settings, layout, progress and workers."""
    session = call.session(id)
    return await description(call, session, await describe.show(session))


@router.patch(
    "/sessions/{id}",
    **openapi.route(
        schemas.Session, body=schemas.Changes, query=schemas.DryRun, keyed=True, aimed=True
    ),
)
async def change_session(call: ThisCall, id: SessionId) -> Reply:
    """Change settings from the next step on. Objects merge, lists replace, and null resets."""
    session, is_dry_run = call.session(id), call.query(schemas.DryRun).dry_run
    settings = await call.json()
    key = None if is_dry_run else call.request_key(settings)
    shown = await edit.patch(session, settings, is_dry_run, key, aim.created_at(call))
    return await description(call, session, shown)


@router.delete("/sessions/{id}", **openapi.route(None, 204, query=schemas.Meant))
async def delete_session(call: ThisCall, id: SessionId) -> Reply:
    """Delete a session and all that the store holds for it."""
    if call.idempotency_key:
        raise Invalid(
            "A deleted session cannot remember an Idempotency-Key. Leave it out: a 404 to a "
            "resend means that the session is gone."
        )
    await deleting.delete(call.replica, call.key(id), call.query(schemas.Meant).created_at)
    return Reply(204)


@router.post(
    "/sessions/{id}/fork", **openapi.route(schemas.Session, 201, body=schemas.Fork, keyed=True)
)
async def fork_session(call: ThisCall, id: SessionId) -> Reply:
    """Copy a session, with any settings changed."""
    settings = await call.json()
    request, name = call.request_key([id, settings]), settings.pop("id", None)
    scope = (await current(call.session(id))).ledger.epoch if request and name is None else id
    source, session = call.session(id), call.session(_new_id(name, request, scope))
    shown = await lifecycle.fork(source, session, settings, request)
    return await description(call, session, shown, 201)


@router.put(
    "/sessions/{id}/workers/{worker:name}", **openapi.route(None, 204, keyed=True, aimed=True)
)
async def add_worker(call: ThisCall, id: SessionId, worker: str) -> Reply:
    """Wait again for a worker that left, or give a new one its place. Load the params next."""
    call.check_path()
    call.caller.check_worker(worker)
    key = call.request_key(worker)
    await edit.join(call.session(id), worker, key, call.proof, aim.created_at(call))
    return Reply(204)


@router.delete(
    "/sessions/{id}/workers/{worker:name}", **openapi.route(None, 204, keyed=True, aimed=True)
)
async def remove_worker(call: ThisCall, id: SessionId, worker: str) -> Reply:
    """Stop waiting for a worker. It may come back."""
    call.check_path()
    call.caller.check_worker(worker)
    key = call.request_key(worker)
    await edit.leave(call.session(id), worker, key, call.proof, aim.created_at(call))
    return Reply(204)


@router.post(
    "/sessions/{id}/roll",
    **openapi.route(schemas.Roll, body=schemas.RollRequest, keyed=True, aimed=True),
)
async def act_in_roll(call: ThisCall, id: SessionId) -> Reply:
    """Announce a worker's start, call the roll or answer it, or take a place in the team."""
    asked = parse(schemas.RollRequest, await call.json())
    call.caller.check_worker(asked.worker)
    action = RollAction(asked.worker, asked.token, asked.action)
    key, meant = call.request_key(asked.model_dump()), aim.created_at(call)
    return document(await edit.act_in_roll(call.session(id), action, key, call.proof, meant))


@router.get("/sessions/{id}/roll", **openapi.route(schemas.Roll, query=schemas.Listening))
async def show_roll(call: ThisCall, id: SessionId) -> Reply:
    """The roll call, as one worker sees it."""
    asked = call.query(schemas.Listening)
    call.caller.check_worker(asked.worker)
    return document(
        await describe.show_roll(call.session(id), asked.worker, asked.token, asked.wait)
    )


def _new_id(given: Any, request: RequestKey | None, scope: str) -> str:
    """Where the service picks the id, a resend must lead to the same one."""
    if request and given in (None, {}, []):
        return hashlib.sha256(f"{scope}{request.route} {request.key}".encode()).hexdigest()[:32]
    return creation.read_id(given)


async def _from_json(call: Call) -> Creation:
    if fields := call.query_texts():
        raise Invalid(
            f"With JSON, this route takes no query string. Leave {quoted(next(iter(fields)))} out, "
            f"or put it in the body. For a file of weights, set Content-Type: {media.SAFETENSORS}."
        )
    given = await call.json()
    effort = 64 * call.body.bytes_read
    request = await offload(effort, call.request_key, given)
    id = given.pop("id", None)
    return Creation(id, *await offload(effort, _read_creation, given, call.limits), request)


def _read_creation(given: dict[str, Any], limits: Limits) -> tuple[Setup, Packed | None]:
    if (values := given.pop("params", None)) in (None, {}, []):
        return read_setup(given, limits), None
    named = read_named(values, "params")
    shapes = creation.listed_shapes(given.get("shapes")) or {}
    for name in values:
        if name not in named or isinstance(named[name], Rows):
            raise Invalid(f"params needs all the values of {quoted(name)}, as a list of numbers.")
    if isinstance(shapes, dict):
        shapes = {name: getattr(array, "shape", ()) for name, array in named.items()} | shapes
    setup = read_setup(given | {"shapes": shapes}, limits)
    return setup, whole(setup.layout, named, "params")
