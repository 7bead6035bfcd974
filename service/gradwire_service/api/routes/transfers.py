"""Parameters and checkpoints, in and out."""

from fastapi import APIRouter

from gradwire.protocol import buffers, media
from gradwire_service.api import aim, checkpoint_bodies, openapi, replies, schemas
from gradwire_service.api.call import Call, SessionId, ThisCall
from gradwire_service.api.encodings import ENCODINGS
from gradwire_service.api.replies import Reply, document
from gradwire_service.sessions import (
    Setup,
    current,
    describe,
    edit,
    export,
    lifecycle,
    offload,
    require_created_at,
)

router = APIRouter(tags=["Parameters and checkpoints"])
_SAME = b"session=same"


@router.get(
    "/sessions/{id}/params", **openapi.route(schemas.Params, query=schemas.View, binary="reply")
)
async def get_params(call: ThisCall, id: SessionId) -> Reply:
    """The server's copy of the parameters, in the encoding that `Accept` names."""
    view, encoding = call.query(schemas.View).view, ENCODINGS[call.accepted(media.JSON)]

    def make_room(setup: Setup) -> None:
        encoding.make_room(call, setup, setup.layout.everything, True)
        call.reserve(setup.layout.nbytes)

    session = call.session(id)
    params, fields, epoch = await describe.params(session, view, make_room)
    call.account = session.key, epoch
    return await encoding.write("params", params, fields)


@router.put(
    "/sessions/{id}/params",
    **openapi.route(
        schemas.Replaced,
        body=schemas.NewParams,
        query=schemas.Initial,
        binary="body",
        keyed=True,
        aimed=True,
    ),
)
async def put_params(call: ThisCall, id: SessionId) -> Reply:
    """Replace the parameters, and keep the optimizer's state."""
    session, initial = call.session(id), call.query(schemas.Initial).initial
    state, encoding = await current(session), ENCODINGS[call.encoding(*ENCODINGS)]
    require_created_at(session.key, state.ledger.created_at, aim.created_at(call))
    call.account = session.key, state.ledger.epoch
    call.reserve(state.setup.layout.nbytes)
    params = await encoding.read_params(call, state.setup)
    key = await offload(params.values.nbytes, call.request_key, buffers.as_bytes(params.values))
    return document(await edit.replace_params(session, state.ledger.epoch, params, initial, key))


@router.get("/sessions/{id}/checkpoint", **openapi.route(bytes))
async def get_checkpoint(call: ThisCall, id: SessionId) -> Reply:
    """The whole session, as one safetensors file.

    With `Prefer: history=outline`, the file has only a few hundred points of the history. With
    `Prefer: session=same`, it also has what a PUT needs to go on as this very session.
    """
    with_history = not _prefers(call, b"history=outline")
    file = await export(call.session(id), with_history, call.reserve, _prefers(call, _SAME))
    saving = b"content-disposition", f'attachment; filename="{id}.safetensors"'.encode()
    return checkpoint_bodies.reply(call, file, [saving])


@router.put(
    "/sessions/{id}/checkpoint",
    **openapi.route(
        schemas.Session, 201, also=200, body=bytes, query=schemas.Replace, keyed=True, aimed=True
    ),
)
async def put_checkpoint(call: ThisCall, id: SessionId) -> Reply:
    """Make a session from a checkpoint (201), or with `replace` restore over a live one (200).

    With `Prefer: session=same`, a new session keeps the file's stamps, workers and times.
    """
    session, asked = call.session(id), call.query(schemas.Replace)
    shards = (
        await lifecycle.shards_for_restore(session, asked.shards) if asked.replace else asked.shards
    )
    checkpoint, key = await checkpoint_bodies.read(call, shards)
    if not _prefers(call, _SAME):  # A backup may have the sessions of a name that was removed.
        await call.check_owner(session)
    shown, is_new = await lifecycle.restore(
        session, checkpoint, asked.replace, key, _prefers(call, _SAME), aim.created_at(call)
    )
    return await replies.description(call, session, shown, 201 if is_new else 200)


def _prefers(call: Call, preference: bytes) -> bool:
    return preference in call.headers.get(b"prefer", b"").lower()
