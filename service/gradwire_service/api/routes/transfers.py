"""Parameters and checkpoints, in and out."""

from fastapi import APIRouter

from gradwire.protocol import buffers, media, safetensors
from gradwire.protocol.errors import Conflict, Invalid
from gradwire.protocol.layout import Packed
from gradwire_service.api import json_tensors, openapi, replies, schemas
from gradwire_service.api.call import Call, SessionId, ThisCall
from gradwire_service.api.json_text import BINARY_HINT
from gradwire_service.api.replies import Reply, document
from gradwire_service.sessions import arithmetic, changes, checkpoints, origins
from gradwire_service.sessions.checkpoints import Checkpoint
from gradwire_service.sessions.params import require_finite, whole
from gradwire_service.sessions.settings import parse
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.state import State
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.vectors import Vector

router = APIRouter(tags=["Parameters and checkpoints"])


@router.get(
    "/sessions/{id}/params", **openapi.route(schemas.Params, query=schemas.View, binary="reply")
)
async def get_params(call: ThisCall, id: SessionId) -> Reply:
    """The server's copy of the parameters, in the encoding that `Accept` names."""
    view, accepted = call.query(schemas.View).view, call.accepted(media.JSON)

    async def attempt(state: State) -> tuple[Vector, dict[str, object]]:
        layout, ledger, optimizer = state.setup.layout, state.ledger, state.tensors.optimizer
        if not ledger.has_params:
            raise Conflict("This session has only the shapes of its tensors. PUT its params first.")
        if accepted == media.RAW:
            state.setup.require_order("A raw body")
        elif accepted == media.JSON:
            replies.make_room_for_json(call, layout.size)
        call.reserve(layout.nbytes)
        if view == "eval":
            values = await offload(layout.nbytes, optimizer.eval_params)
        else:
            values = await offload(layout.nbytes, arithmetic.copy, optimizer.params)
        return Vector(Packed(layout.everything, values)), {
            "step": ledger.step,
            "stamp": ledger.stamp,
        }

    params, fields = await call.session(id).read(attempt)
    return await replies.tensors(accepted, "params", params, fields)


@router.put(
    "/sessions/{id}/params",
    **openapi.route(
        schemas.Replaced, body=schemas.NewParams, query=schemas.Initial, binary="body", keyed=True
    ),
)
async def put_params(call: ThisCall, id: SessionId) -> Reply:
    """Replace the parameters, and keep the optimizer's state."""
    session, initial = call.session(id), call.query(schemas.Initial).initial
    state = await session.current()
    birth, params = state.ledger.birth, await _read_params(call, state.setup)
    content = buffers.as_bytes(params.values)
    key = await offload(len(content), call.request_key, content)
    return document(await changes.replace_params(session, birth, params, initial, key))


@router.get("/sessions/{id}/checkpoint", **openapi.route(bytes))
async def get_checkpoint(call: ThisCall, id: SessionId) -> Reply:
    """The whole session, as one safetensors file."""

    async def attempt(state: State) -> list[memoryview]:
        call.reserve(nbytes := sum(map(len, state.tensors.sections().values())))
        return await offload(max(nbytes, state.setup.nbytes), checkpoints.write, state)

    pieces = await call.session(id).read(attempt)
    saving = b"content-disposition", f'attachment; filename="{id}.safetensors"'.encode()
    return Reply(200, media.SAFETENSORS, pieces, [saving])


@router.put(
    "/sessions/{id}/checkpoint",
    **openapi.route(schemas.Session, 201, also=200, body=bytes, query=schemas.Replace, keyed=True),
)
async def put_checkpoint(call: ThisCall, id: SessionId) -> Reply:
    """Make a session from a checkpoint (201), or with `replace` restore over a live one (200)."""
    key, replace = call.key(id), call.query(schemas.Replace).replace
    file = await call.safetensors_file()
    checkpoint = await offload(64 * safetensors.header_size(file), Checkpoint, file, call.limits)
    request = await offload(len(file), call.request_key, file)
    shown, is_new = await origins.restore(call.registry, key, checkpoint, replace, request)
    return replies.description(call, shown, 201 if is_new else 200)


async def _read_params(call: Call, setup: Setup) -> Packed:
    layout, encoding = setup.layout, call.encoding(media.JSON, media.RAW, media.SAFETENSORS)
    call.reserve(layout.nbytes)
    if encoding == media.RAW:
        setup.require_order("A raw body")
        call.expect(layout.size, setup.dtype_name)
        await call.read((vector := Vector.blank(layout.everything)).raw())
        await offload(layout.nbytes, require_finite, vector.packed, "params")
        return vector.packed
    if encoding == media.JSON:
        if not (body := await call.json()) and not call.body.bytes_read:
            raise Invalid(f"The body is empty, so it holds no params. {BINARY_HINT}")
        given = parse(schemas.NewParams, body).params
        named = await offload(8 * call.body.bytes_read, json_tensors.read_named, given, "params")
    else:
        named = safetensors.with_rows(await call.safetensors())
    return await offload(layout.nbytes, whole, layout, named, "params")
