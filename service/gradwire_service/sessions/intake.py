"""The ways in which a gradient comes in: whole, as one long stream, or in parts."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

from pydantic import BeforeValidator, Field
from xxhash import xxh3_64_hexdigest

from gradwire.protocol.codecs import BLOCK
from gradwire.protocol.errors import Invalid, PartsMissing
from gradwire.protocol.layout import Selection
from gradwire_service.optim.options import with_exponent_read
from gradwire_service.sessions.names import unique_name
from gradwire_service.sessions.norms import Norm
from gradwire_service.sessions.payloads import Payload
from gradwire_service.sessions.requests import Received, Request, StepFields
from gradwire_service.sessions.session import Session
from gradwire_service.sessions.state import State
from gradwire_service.sessions.stepping import Step
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.uploads import Upload
from gradwire_service.sessions.vectors import Vector
from gradwire_service.store import CHUNK_BYTES, INLINE_BYTES, SessionKey

Caller = tuple[SessionKey, str | None]

MOST_PARTS = 4096
UPLOAD_PATTERN = r"^[A-Za-z0-9]{1,32}$"
PartSize = Annotated[
    int, Field(gt=0, le=2**40, multiple_of=BLOCK), BeforeValidator(with_exponent_read)
]


class RawFields(StepFields):
    """The query string beside a binary body."""

    skip: str = Field("", description="Places in `layout` that a raw body leaves out: `0,4-7`.")
    upload: str | None = Field(None, pattern=UPLOAD_PATTERN, description="Commits these parts.")
    part_size: PartSize | None = Field(None, description="The values in each part.")
    clip_norm: float | None = Field(
        None, ge=0, description="The gradient's norm, for previews under `clip.norm`."
    )
    previewed: bool = Field(False, description="The caller holds a preview of each part.")


async def step_whole(
    session: Session, state: State, fields: StepFields, vector: Vector, request: Request
) -> Step:
    """A gradient that is in memory already."""
    birth, setup, packed = state.ledger.birth, state.setup, vector.packed
    async with session.payload() as payload:
        await payload.add(vector.sections())
        await state.setup.load_kernels()
        norm = await offload(packed.values.nbytes, Norm(setup, packed).finish)
        gradient = Received(vector, payload, norm, setup)
        name = unique_name() if fields.step is None else None
        return await Step(session, birth, fields, request, gradient, name).enter()


async def step_streamed(
    session: Session, state: State, fields: RawFields, selection: Selection, request: Request
) -> Step:
    """A raw body. A long one is stored and worked on while the rest of it arrives."""
    setup = state.setup
    itemsize = setup.layout.dtype.itemsize
    if selection.size * itemsize <= INLINE_BYTES:
        vector = Vector.blank(selection, setup.wire)
        await request.read(vector.raw())
        vector.decode(0, selection.size)
        return await step_whole(session, state, fields, vector, request)
    await setup.load_kernels()
    async with session.payload() as payload:
        upload = Upload(session, state, selection, CHUNK_BYTES // itemsize, unique_name(), payload)
        request.hold(upload.reservation)
        for index in range(upload.count):
            await upload.receive(index, request.read)
            await upload.preview(index, fields, fields.clip_norm)
        gradient = await upload.finish()
        return await Step(session, upload.birth, fields, request, gradient, upload.tag).enter()


class OpenUpload:
    """A step in parts, between its requests.

    The store has its parts too. So while no request is using it, it gives its memory to any that
    needs the room, and its commit reads the parts back.
    """

    def __init__(self, tag: str, payload: Payload) -> None:
        self.tag, self.payload = tag, payload
        self.in_memory: Upload | None = None
        self.used_at = time.monotonic()
        self.users = 0

    @property
    def is_idle(self) -> bool:
        return not (self.users or self.payload.held_bytes)  # Held parts are not in the store yet.

    def give_way(self) -> None:
        if self.in_memory:
            self.in_memory.release()
        self.in_memory = None

    async def abandon(self) -> None:
        self.give_way()
        await self.payload.withdraw()


class Intake:
    """Each caller's latest step in parts."""

    def __init__(self) -> None:
        self._open: dict[Caller, OpenUpload] = {}

    @asynccontextmanager
    async def upload(
        self, session: Session, state: State, fields: RawFields, selection: Selection
    ) -> AsyncIterator[Upload]:
        """The upload that these fields name, which takes the place of the caller's last one."""
        caller, tag = (session.key, fields.worker), _tag(state, fields, selection)
        await state.setup.load_kernels()
        while (own := self._open.get(caller)) and own.tag != tag:
            await self._open.pop(caller).abandon()
        own = own or OpenUpload(tag, session.payload())
        if own.in_memory is None:
            part_size = fields.part_size or 0
            own.in_memory = Upload(session, state, selection, part_size, tag, own.payload)
            own.in_memory.reservation.holder = own
        self._open[caller] = own
        own.users += 1
        try:
            yield own.in_memory
            # A commit at another replica waits only briefly for a part that has been answered.
            await own.payload.keep_pace()
        finally:
            own.users, own.used_at = own.users - 1, time.monotonic()

    async def commit(
        self,
        session: Session,
        state: State,
        fields: RawFields,
        selection: Selection,
        request: Request,
    ) -> Step:
        caller, tag = (session.key, fields.worker), _tag(state, fields, selection)
        birth, own = state.ledger.birth, self._open.get(caller)
        if not (own and own.tag == tag and own.in_memory and own.in_memory.is_complete):
            with suppress(PartsMissing):  # It was not committed before.
                return await Step(session, birth, fields, request, None, tag).enter()
        async with self.upload(session, state, fields, selection) as upload, upload.payload:
            del self._open[caller]
            request.hold(upload.reservation)
            return await Step(session, birth, fields, request, await upload.finish(), tag).enter()

    async def drop_stalled(self, since: float) -> None:
        """Their parts are left to expire, since the upload may go on at another replica."""
        for caller, own in list(self._open.items()):
            if not own.users and own.used_at < since:
                self._open.pop(caller).give_way()
                own.payload.close()

    async def drop_session(self, key: SessionKey) -> None:
        callers = [caller for caller in self._open if caller[0] == key]
        for own in [self._open.pop(caller) for caller in callers]:
            await own.abandon()


def _tag(state: State, fields: RawFields, selection: Selection) -> str:
    """Parts belong together only if all that gives their bytes a meaning is the same."""
    if fields.step is None or fields.part_size is None:
        raise Invalid("A step in parts needs step and part_size in each request's query string.")
    if not 0 < selection.size <= MOST_PARTS * fields.part_size:
        raise Invalid(
            f"{selection.size:,} values in parts of {fields.part_size:,} do not make from 1 to "
            f"{MOST_PARTS:,} parts. Use another part_size."
        )
    meaning = state.ledger.birth, fields.step, fields.worker, fields.part_size, fields.skip
    return f"{fields.upload}-{xxh3_64_hexdigest(repr(meaning).encode())}"
