"""Gradients in, deltas out."""

import time
from collections.abc import Collection
from typing import Any

from fastapi import APIRouter

from gradwire.protocol import media, packing
from gradwire.protocol.errors import Invalid, quoted
from gradwire_service.api import aim, openapi, schemas
from gradwire_service.api.call import Call, SessionId, ThisCall
from gradwire_service.api.encodings import ENCODINGS, Encoding, json, raw, safetensors
from gradwire_service.api.json_text import BINARY_HINT
from gradwire_service.api.replies import Reply, document
from gradwire_service.sessions import (
    EXTRAS,
    Acknowledgement,
    RawFields,
    Receipt,
    Stepping,
    StepResult,
    current,
    describe,
    offload,
    parse,
    rounds,
    stepping_for,
    vector_of,
)
from gradwire_service.sessions import upload as uploads

router = APIRouter(tags=["Steps"])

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
    state, query = await current(session, allow_stale=True), call.query(RawFields)
    call.account = session.key, state.ledger.epoch
    _check_part_fields(query)
    sent_as = media.RAW if query.upload else call.encoding(*ENCODINGS)
    encoding, stepping = ENCODINGS[call.accepted(sent_as)], stepping_for(session, state, call)
    flat: Collection[str] = ()
    try:
        if sent_as == media.RAW:
            await _take_raw(call, stepping, query, encoding)
        else:
            flat = await _take_named(call, stepping, query, encoding, sent_as == media.JSON)
    except Invalid:
        await describe.raise_if_recreated(session, state)
        raise
    result = await stepping.result()
    call.note_step(stepping.seconds, time.perf_counter() - began)
    if isinstance(result, Acknowledgement):
        return _acknowledgement(result, encoding)
    fields = _fields(result)
    if encoding is not ENCODINGS[media.JSON]:
        fields["settings"] = result.settings_digest
    elif result.nearest_deltas:  # For a loop that only ever adds.
        fields["deltas"] = json.write_named(result.nearest_deltas.packed, flat)
    if query.replicas is not None:
        kind = (
            "zeros" if result.receipt.gives == "zeros" and result.kind == "deltas" else result.kind
        )
        return raw.write_outline(kind, result.vector, {"basis": result.basis or "", **fields})
    if query.upload and query.previewed and _was_previewed(result, query.skip):
        fields = {"body": "previews", "basis": result.basis, **fields}
        return Reply(200, media.RAW, (), media.to_headers(fields))
    vector = raw.as_asked(result.vector, query.exact)
    stepping.transaction.for_reply(encoding.hold_reply, call, vector, stepping.can_be_resent)
    return await encoding.write(result.kind, vector, fields, flat)


@router.post(
    "/sessions/{id}/close", **openapi.route(schemas.Closed, body=schemas.Closing, aimed=True)
)
async def close_round(call: ThisCall, id: SessionId) -> Reply:
    """Close a population's round with the gradients that it has. A resend changes nothing."""
    closing = parse(schemas.Closing, await call.json())
    return document(await rounds.close(call.session(id), closing.step, aim.created_at(call)))


def _check_part_fields(query: RawFields) -> None:
    if query.shard is not None or (query.replicas is not None and not query.upload):
        raise Invalid(
            "A slice goes up in parts with shard, and its commit has upload and replicas."
        )
    if query.parts is not None:
        raise Invalid("parts is for a PUT of several parts in one body. Leave it out of a step.")
    if query.rows and not query.upload:
        raise Invalid("rows is for slices that go up as files, and for their commit. Leave it out.")


async def _take_raw(call: Call, stepping: Stepping, fields: RawFields, reply_in: Encoding) -> None:
    call.caller.check_step(fields)
    setup = stepping.state.setup
    form = raw.form_of(setup, fields.skip, fields.exact)
    reply_in.make_room(call, setup, form.selection, stepping.may_get_params)
    if not fields.upload:
        call.expect(*form.expected(0, form.selection.size))
        await stepping.take_raw(fields, form)
    elif await call.body.read(memoryview(bytearray(1))):
        raise Invalid("With upload, a step commits parts that were PUT before, and has no body.")
    else:
        await uploads.commit_parts(stepping, fields, form, call)


async def _take_named(
    call: Call, stepping: Stepping, query: RawFields, reply_in: Encoding, is_json: bool
) -> Collection[str]:
    """Returns the names of the tensors that came as flat lists."""
    setup, layout = stepping.state.setup, stepping.state.setup.layout
    if is_json and query.model_fields_set:
        raise Invalid(
            f"With a JSON body, {quoted(min(query.model_fields_set))} goes in the body and not in "
            f"the query string. {BINARY_HINT}"
        )
    if query.skip:
        raise Invalid("skip is for raw bodies. Leave the tensors out of the file instead.")
    if query.exact:
        raise Invalid("exact is for raw bodies. A safetensors file is never lossy.")
    fields, named, extras = (
        await json.read_step(call) if is_json else (query, *await safetensors.read_step(call))
    )
    call.caller.check_step(fields)
    size = packing.count_values(named)
    nbytes = 2 * size * layout.dtype.itemsize
    for name, extra in extras.items():
        setup.require_order(name)
        nbytes += EXTRAS[name].working_copies * 8 * extra.size
    call.reserve(nbytes)
    vector = await offload(nbytes, vector_of, layout, named, extras)
    reply_in.make_room(call, setup, vector.packed.selection, stepping.may_get_params)
    await stepping.take_whole(fields, vector)
    return json.came_flat(layout, named) if is_json else ()


def _was_previewed(result: StepResult, skip: str) -> bool:
    """Not if other workers sent tensors that this caller's parts left out."""
    selection = result.vector.packed.selection
    return bool(result.basis) and selection.same_as(media.from_skip(selection.layout, skip))


def _acknowledgement(result: Acknowledgement, encoding: Encoding) -> Reply:
    fields = {"step": result.step, "applied": False, "pending": result.receipt is None}
    if result.receipt:
        _add_receipt(fields, result.receipt)
    if encoding is ENCODINGS[media.JSON]:
        return document(fields)
    return Reply(200, media.RAW, (), media.to_headers({"body": "none", **fields}))


def _fields(result: StepResult) -> dict[str, Any]:
    fields: dict[str, Any] = {"step": result.step, "stamp": result.stamp}
    _add_receipt(fields, result.receipt)
    return fields | result.notes


def _add_receipt(fields: dict[str, Any], receipt: Receipt) -> None:
    for name in _RECEIPT_FIELDS:
        if (value := getattr(receipt, name)) is not None:
            fields[name] = value
