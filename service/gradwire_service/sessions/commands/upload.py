"""Steps in parts. A part changes nothing, and one commit takes them all."""

from contextlib import AbstractAsyncContextManager, suppress

from xxhash import xxh3_64_hexdigest

from gradwire.protocol.errors import Invalid, PartsMissing
from gradwire_service.sessions.commands.step import Request, Stepping
from gradwire_service.sessions.config.fields import MOST_PARTS, RawFields
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.wiring import RawForm
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.uploads import Upload


def open_upload(
    session: HotSession, state: State, fields: RawFields, form: RawForm
) -> AbstractAsyncContextManager[Upload]:
    tag = _tag(state, fields, form)
    return session.replica.uploads.use(session, state, fields, form, tag)


async def commit_parts(
    stepping: Stepping, fields: RawFields, form: RawForm, request: Request
) -> None:
    session, state = stepping.session, stepping.state
    uploads, tag = session.replica.uploads, _tag(state, fields, form)
    if not uploads.is_complete(session.key, fields.worker, tag):
        with suppress(PartsMissing):  # It was not committed before, so its parts must be fetched.
            await stepping.submit(fields, None, None, tag)
            return
    async with uploads.use(session, state, fields, form, tag) as upload, upload.payload:
        uploads.close(session.key, fields.worker)
        request.hold(upload.reservation)
        await stepping.submit(fields, await upload.finish(), upload.payload, tag)


def _tag(state: State, fields: RawFields, form: RawForm) -> str:
    """Parts belong together only if all that gives their bytes a meaning is the same."""
    if fields.step is None or fields.part_size is None:
        raise Invalid("A step in parts needs step and part_size in each request's query string.")
    size = form.selection.size
    if form.coding and not form.is_divisible and fields.part_size < size:
        raise Invalid(f"A {form.coding.codec.name} body cannot be cut into parts. Send it whole.")
    if not 0 < size <= MOST_PARTS * fields.part_size:
        raise Invalid(
            f"{size:,} values in parts of {fields.part_size:,} do not make from 1 to "
            f"{MOST_PARTS:,} parts. Use another part_size."
        )
    meaning = state.ledger.epoch, fields.step, fields.worker, fields.part_size, fields.skip
    return f"{fields.upload}-{xxh3_64_hexdigest((repr(meaning) + fields.exact).encode())}"
