"""The parts of a step and of its result, and the slices of a sharded session. None changes it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, Path

from gradwire.protocol import media
from gradwire.protocol.errors import Invalid, Refused
from gradwire_service.api import openapi
from gradwire_service.api.call import Call, SessionId, ThisCall
from gradwire_service.api.encodings import raw, safetensors
from gradwire_service.api.replies import Reply
from gradwire_service.sessions import (
    MOST_PARTS,
    MOST_SHARDS,
    UPLOAD_PATTERN,
    HotSession,
    PartPreview,
    RawFields,
    RawForm,
    RoundPartFields,
    SliceFields,
    State,
    current,
    describe,
    read_round_part,
    rounds,
    slices,
)
from gradwire_service.sessions import upload as uploads

router = APIRouter(tags=["Steps"])


@router.put("/sessions/{id}/parts/{upload}/{index}", **openapi.part_route(RawFields))
async def put_part(
    call: ThisCall,
    id: SessionId,
    upload: Annotated[str, Path(pattern=UPLOAD_PATTERN)],
    index: Annotated[int, Path(ge=0, lt=MOST_PARTS)],
) -> Reply:
    """Send one part of a raw gradient, and get a preview of its deltas. This changes nothing."""
    session = call.session(id)
    state, fields = await current(session, allow_stale=True), call.query(RawFields)
    call.caller.check_step(fields)
    if slices.may_be_recreated(session, state, fields):
        state = await current(session)
    fields.upload, call.account = upload, (session.key, state.ledger.epoch)
    async with _unless_recreated(session, state):
        target, own = await _slice_or_whole(session, state, fields.shard)
        form = raw.form_of(own.setup, fields.skip, fields.exact)
        if fields.rows:
            reply = await _take_slice_file(call, target, own, fields, form)
        else:
            reply = await _take_part(call, target, own, fields, form, index)
    if fields.shard is not None:
        reply.raw_headers += media.to_headers({"replica": call.replica.shards.address})
    return reply


@router.get("/sessions/{id}/deltas/{index}", **openapi.part_route(RoundPartFields, has_body=False))
async def get_round_part(
    call: ThisCall, id: SessionId, index: Annotated[int, Path(ge=0, lt=MOST_PARTS)]
) -> Reply:
    """Wait for a part of a sync round's deltas, as a preview or once the round has closed."""
    session, fields = call.session(id), call.query(RoundPartFields)
    state = await current(session, allow_stale=True)
    call.account = session.key, state.ledger.epoch
    async with _unless_recreated(session, state):
        target, own = await _slice_or_whole(session, state, fields.shard)
        return await _give_round_part(call, target, own, fields, index)


@router.get("/sessions/{id}/shards/{shard}", **openapi.part_route(SliceFields, has_body=False))
async def get_slice(
    call: ThisCall, id: SessionId, shard: Annotated[int, Path(ge=0, lt=MOST_SHARDS)]
) -> Reply:
    """One slice's parameters, or the deltas of its latest step. 204 if they are not to be had."""
    session, fields = call.session(id), call.query(SliceFields)
    state = await current(session, allow_stale=fields.stamp is not None)
    call.account = session.key, state.ledger.epoch
    state.setup.require_order("A raw body")
    if fields.stamp is None:
        await rounds.close_if_overdue(session)
    async with _unless_recreated(session, state):
        found = await slices.read(slices.slice_of(session, state, shard), fields, call.reserve)
    if found is None:
        return Reply(204)
    if call.accepted(media.RAW) == media.SAFETENSORS:
        safetensors.hold_reply(call, found[0], refusable=True)
        return safetensors.write_slice(found[0], {"body": fields.of, **found[1]})
    raw.hold_reply(call, vector := raw.as_asked(found[0], fields.exact), refusable=True)
    return await raw.write(fields.of, vector, found[1])


async def _give_round_part(
    call: Call, session: HotSession, state: State, fields: RoundPartFields, index: int
) -> Reply:
    selection = raw.form_of(state.setup, fields.skip, fields.exact).selection
    indices = range(index, index + (fields.parts or 1))
    if indices[-1] >= (count := -(-selection.size // fields.part_size)):
        raise Invalid(f"There is no part {indices[-1]}: they count from 0 to {count - 1}.")
    if first := await read_round_part(session, fields, selection, index, call):
        call.reserve((first.stop - first.start) * selection.layout.dtype.itemsize)
    if not (first and fields.parts):
        return raw.write_part(first, fields.exact)

    async def rest() -> AsyncIterator[PartPreview | None]:
        for each in indices[1:]:
            yield await read_round_part(session, fields, selection, each, call)

    starts = [min(each * fields.part_size, selection.size) for each in (*indices, indices.stop)]
    return raw.write_parts(first, rest(), starts, fields.exact)


async def _take_part(
    call: Call, session: HotSession, state: State, fields: RawFields, form: RawForm, index: int
) -> Reply:
    async with uploads.open_upload(session, state, fields, form) as parts:
        if (last := index + (fields.parts or 1) - 1) >= parts.count:
            raise Invalid(f"There is no part {last}: they count from 0 to {parts.count - 1}.")
        call.expect(*form.expected(parts.span(index)[0], parts.span(last)[1]))
        for each in range(index, last + 1):
            await parts.payload.keep_pace()
            await parts.receive(each, call.read)
            preview = await parts.preview(each, fields)
        return raw.write_part(None if fields.parts else preview, fields.exact)


async def _take_slice_file(
    call: Call, session: HotSession, state: State, fields: RawFields, form: RawForm
) -> Reply:
    if fields.shard is None:
        raise Invalid("rows is for the slices of a sharded session. Give shard, or leave it out.")
    packed = await safetensors.read_slice(call, form.selection)
    await uploads.put_whole(session, state, fields, packed)
    return Reply(204)


@asynccontextmanager
async def _unless_recreated(session: HotSession, state: State) -> AsyncIterator[None]:
    """A refusal stands only if `state` is not of a deleted session that had the same id."""
    try:
        yield
    except Refused:
        await describe.raise_if_recreated(session, state)
        raise


async def _slice_or_whole(
    session: HotSession, state: State, shard: int | None
) -> tuple[HotSession, State]:
    if shard is None:
        return session, state
    own = slices.slice_of(session, state, shard)
    return own, await current(own, allow_stale=True)
