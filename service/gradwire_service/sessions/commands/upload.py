"""Steps in parts. A part changes nothing, and one commit takes them all."""

from contextlib import AbstractAsyncContextManager, suppress

from xxhash import xxh3_64_hexdigest

from gradwire.protocol import buffers
from gradwire.protocol.errors import Conflict, Invalid, PartsMissing
from gradwire.protocol.layout import Packed
from gradwire_service.sessions.commands.step import Request, Stepping
from gradwire_service.sessions.config.fields import MOST_PARTS, RawFields
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.wiring import RawForm
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.uploads import Upload


def open_upload(
    session: HotSession, state: State, fields: RawFields, form: RawForm
) -> AbstractAsyncContextManager[Upload]:
    tag = _tag(state, fields)
    _check_cut(fields, form)
    return session.replica.uploads.use(session, state, fields, form, tag)


async def put_whole(session: HotSession, state: State, fields: RawFields, packed: Packed) -> None:
    """A slice that has sparse rows, as the only part of its upload."""
    form, size = RawForm(packed.selection, None), packed.selection.size
    if (fields.part_size or size) < size:
        raise Invalid("A slice's file is its only part, so part_size must be at least its size.")
    data = buffers.as_bytes(packed.values)

    async def read(into: memoryview) -> None:
        into[:] = data

    async with open_upload(session, state, fields, form) as upload:
        if upload.vector.coded or not upload.vector.packed.selection.same_as(packed.selection):
            raise Conflict("This slice came before with other rows. Use a new upload id.")
        await upload.receive(0, read)


async def commit_parts(
    stepping: Stepping, fields: RawFields, form: RawForm, request: Request
) -> None:
    session, state = stepping.session, stepping.state
    uploads, tag = session.replica.uploads, _tag(state, fields)
    if fields.replicas is not None:
        return await stepping.take_slices(fields, form, tag)
    if not uploads.is_complete(session.key, fields.worker, tag):
        with suppress(PartsMissing):  # It was not committed before, so its parts must be fetched.
            return await stepping.submit(fields, None, None, tag)
    _check_cut(fields, form)  # Only now: a resend of slices' commit has their `part_size`.
    async with uploads.use(session, state, fields, form, tag) as upload, upload.payload:
        uploads.close(session.key, fields.worker)
        request.hold(upload.reservation)
        return await stepping.take_upload(fields, upload)


def _check_cut(fields: RawFields, form: RawForm) -> None:
    size, part_size = form.selection.size, fields.part_size or 0
    if form.coding and not form.coding.codec.is_divisible and part_size < size:
        raise Invalid(f"A {form.coding.codec.name} body cannot be cut into parts. Send it whole.")
    if size > MOST_PARTS * part_size or (not size and fields.shard is None):
        raise Invalid(
            f"{size:,} values in parts of {part_size:,} do not make from 1 to "
            f"{MOST_PARTS:,} parts. Use another part_size."
        )


def _tag(state: State, fields: RawFields) -> str:
    """Parts belong together only if all that gives their bytes a meaning is the same."""
    if fields.step is None or fields.part_size is None:
        raise Invalid("A step in parts needs step and part_size in each request's query string.")
    meaning = state.ledger.epoch, fields.step, fields.worker, fields.part_size, fields.skip
    text = repr(meaning) + fields.exact + " rows" * fields.rows
    return f"{fields.upload}-{xxh3_64_hexdigest(text.encode())}"
