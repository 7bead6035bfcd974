"""Gradients in, deltas out."""

import math
import time
from collections.abc import Collection
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Path

from gradwire.protocol import media, packing, safetensors
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Rows, Selection
from gradwire_service.api import json_tensors, openapi, replies, schemas
from gradwire_service.api.call import Call, SessionId, ThisCall
from gradwire_service.api.json_text import BINARY_HINT
from gradwire_service.api.replies import Reply
from gradwire_service.sessions import intake
from gradwire_service.sessions.intake import MOST_PARTS, UPLOAD_PATTERN, RawFields
from gradwire_service.sessions.requests import Answer, StepFields
from gradwire_service.sessions.session import Session
from gradwire_service.sessions.settings import parse
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.state import State
from gradwire_service.sessions.stepping import Step
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.uploads import Upload
from gradwire_service.sessions.vectors import Vector

router = APIRouter(tags=["Steps"])

_HESSIAN_COPIES = 5  # In float64, as it is stored, and the three that solving takes.
_RECEIPT_FIELDS = ("applied", "lr", "grad_norm", "staleness", "damping", "restarted", "reason")


@router.post(
    "/sessions/{id}/step",
    **openapi.route(
        schemas.StepReply, body=schemas.StepBody, query=RawFields, binary="both", keyed=True
    ),
)
async def step(call: ThisCall, id: SessionId) -> Reply:
    """Send a gradient. Add the reply's `deltas` to your parameters, or take its `params`.

    Beside a binary body, the other fields go in the query string, and come back as `Gradwire-*`
    headers. With `upload` and no body, this commits a step in parts.
    """
    began, session = time.perf_counter(), call.session(id)
    state, query = await session.current(trust=True), call.query(RawFields)
    encoding = (
        media.RAW if query.upload else call.encoding(media.JSON, media.RAW, media.SAFETENSORS)
    )
    accepted, birth = call.accepted(encoding), state.ledger.birth
    flat: Collection[str] = ()
    try:
        if accepted == media.RAW:
            state.setup.require_order("A raw body")
        if encoding == media.RAW:
            entered = await _step_raw(call, session, state, query, accepted)
        else:
            entered, flat = await _step_named(call, session, state, query, encoding, accepted)
    except Invalid:
        await session.check_birth(birth)
        raise
    answer = await entered.answer()
    call.note_step(entered.seconds, time.perf_counter() - began)
    fields = _fields(answer)
    if accepted != media.JSON:
        fields["settings"] = entered.settings_digest
    if query.upload and query.previewed and answer.basis:
        fields = {"body": "previews", "basis": answer.basis, **fields}
        return Reply(200, media.RAW, (), media.to_headers(fields))
    with entered.replying():
        replies.hold_for(call, accepted, answer.vector, entered.can_be_resent)
    return await replies.tensors(accepted, answer.kind, answer.vector, fields, flat)


@router.put("/sessions/{id}/parts/{upload}/{index}", **openapi.part_route(RawFields))
async def put_part(
    call: ThisCall,
    id: SessionId,
    upload: Annotated[str, Path(pattern=UPLOAD_PATTERN)],
    index: Annotated[int, Path(ge=0, lt=MOST_PARTS)],
) -> Reply:
    """Send one part of a raw gradient, and get a preview of its deltas. This changes nothing."""
    session = call.session(id)
    state, fields = await session.current(trust=True), call.query(RawFields)
    fields.upload, birth = upload, state.ledger.birth
    try:
        selection = _selection(state.setup, fields)
        async with call.registry.intake.upload(session, state, fields, selection) as parts:
            return await _receive_part(call, state.setup, fields, parts, index)
    except Invalid:
        await session.check_birth(birth)
        raise


async def _receive_part(
    call: Call, setup: Setup, fields: RawFields, parts: Upload, index: int
) -> Reply:
    if index >= parts.count:
        raise Invalid(f"There is no part {index}: they count from 0 to {parts.count - 1}.")
    start, stop = parts.span(index)
    call.expect(stop - start, setup.dtype_name, setup.wire)
    await parts.receive(index, call.read)
    deltas = await parts.preview(index, fields, fields.clip_norm)
    return replies.Preview(deltas, parts.basis, start, stop) if deltas else Reply(204)


async def _step_raw(
    call: Call, session: Session, state: State, fields: RawFields, accepted: str
) -> Step:
    selection = _selection(state.setup, fields)
    _make_room_for_reply(call, state, selection, accepted)
    if fields.upload:
        if await call.body.read(memoryview(bytearray(1))):
            raise Invalid(
                "With upload, a step commits parts that were PUT before, and has no body."
            )
        return await call.registry.intake.commit(session, state, fields, selection, call)
    call.expect(selection.size, state.setup.dtype_name, state.setup.wire)
    return await intake.step_streamed(session, state, fields, selection, call)


async def _step_named(
    call: Call, session: Session, state: State, query: RawFields, encoding: str, accepted: str
) -> tuple[Step, Collection[str]]:
    """The step, and the names of the tensors that came as flat lists."""
    setup, read = state.setup, _read_json if encoding == media.JSON else _read_safetensors
    fields, named, hessian = await read(call, query)
    flat = json_tensors.came_flat(setup.layout, named) if encoding == media.JSON else ()
    size = sum((t.values if isinstance(t, Rows) else t).size for t in named.values())
    nbytes = 2 * size * setup.layout.dtype.itemsize
    nbytes += 0 if hessian is None else _HESSIAN_COPIES * 8 * hessian.size
    call.reserve(nbytes)
    vector = await offload(nbytes, _vector, setup, named, hessian)
    _make_room_for_reply(call, state, vector.packed.selection, accepted)
    return await intake.step_whole(session, state, fields, vector, call), flat


async def _read_json(
    call: Call, query: RawFields
) -> tuple[StepFields, dict[str, Array | Rows], Array | None]:
    if query.model_fields_set:
        raise Invalid(
            f"With a JSON body, {quoted(min(query.model_fields_set))} goes in the body and not in "
            f"the query string. {BINARY_HINT}"
        )
    given = await call.json()
    if not call.body.bytes_read:
        raise Invalid(f"The body is empty, so grads holds no gradient. {BINARY_HINT}")
    fields = parse(schemas.StepBody, given)
    if given.get("loss", 0) is None:  # JavaScript writes NaN as null.
        fields = fields.model_copy(update={"loss": math.nan})
    effort = 8 * call.body.bytes_read
    named = await offload(effort, json_tensors.read_named, fields.grads, "grads")
    read_hessian = partial(json_tensors.read_array, "hessian", fields.hessian)
    hessian = None if fields.hessian in (None, []) else await offload(effort, read_hessian)
    return fields.model_copy(update={"grads": None, "hessian": None}), named, hessian


async def _read_safetensors(
    call: Call, query: RawFields
) -> tuple[StepFields, dict[str, Array | Rows], Array | None]:
    if query.skip:
        raise Invalid("skip is for raw bodies. Leave the tensors out of the file instead.")
    arrays = await call.safetensors()
    hessian = arrays.pop(safetensors.extra_entry("hessian"), None)
    return query, safetensors.with_rows(arrays), hessian


def _vector(setup: Setup, named: dict[str, Array | Rows], hessian: Array | None) -> Vector:
    packed, size = packing.pack(setup.layout, named), setup.layout.size
    if hessian is None:
        return Vector(packed)
    setup.require_order("hessian")
    packing.check_shape("hessian", hessian, (size, size))
    return Vector(packed, hessian.astype(np.float64).reshape(size, size))


def _selection(setup: Setup, fields: RawFields) -> Selection:
    setup.require_order("A raw body")
    return media.from_skip(setup.layout, fields.skip)


def _make_room_for_reply(call: Call, state: State, selection: Selection, accepted: str) -> None:
    """Before the step, since a refusal must change nothing."""
    gives_params = state.probing or not state.setup.gives_deltas
    layout = state.setup.layout
    if accepted == media.JSON:
        selection = layout.everything if gives_params else selection
        replies.make_room_for_json(call, replies.values_in(accepted, selection))
    elif accepted == media.RAW and selection.rows:
        call.reserve(replies.values_in(accepted, selection) * layout.dtype.itemsize)


def _fields(answer: Answer) -> dict[str, Any]:
    fields = {"step": answer.step, "stamp": answer.stamp}
    for name in _RECEIPT_FIELDS:
        if (value := getattr(answer.receipt, name)) is not None:
            fields[name] = value
    return fields
