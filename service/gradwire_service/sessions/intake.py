"""The ways in which a gradient comes in: whole, as one long stream, or in parts."""

from contextlib import suppress
from typing import Annotated, Protocol

from pydantic import BeforeValidator, Field
from xxhash import xxh3_64_hexdigest

from gradwire.protocol.errors import Invalid, PartsMissing
from gradwire.protocol.layout import Selection
from gradwire.protocol.wire import BLOCK
from gradwire_service.optim.options import with_exponent_read
from gradwire_service.sessions.limits import Reservation
from gradwire_service.sessions.names import unique_name
from gradwire_service.sessions.norms import Norm
from gradwire_service.sessions.requests import Answer, Received, StepFields
from gradwire_service.sessions.session import Session
from gradwire_service.sessions.state import State
from gradwire_service.sessions.stepping import Step
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.uploads import Upload
from gradwire_service.sessions.vectors import Vector
from gradwire_service.store import CHUNK_BYTES, INLINE_BYTES, SessionKey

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


class Request(Protocol):
    async def read(self, into: memoryview) -> None:
        """The next bytes of the body."""

    def hold(self, reservation: Reservation) -> None:
        """Release this once the reply has gone."""

    def release(self) -> None:
        """Release all that is held, now."""


async def step_whole(
    session: Session, state: State, fields: StepFields, vector: Vector, request: Request
) -> Answer:
    """A gradient that is in memory already."""
    birth, setup, packed = state.ledger.birth, state.setup, vector.packed
    async with session.payload() as payload:
        await payload.add(vector.sections())
        await state.setup.load_kernels()
        norm = await offload(packed.values.nbytes, Norm(setup, packed).finish)
        gradient = Received(vector, payload, request.release, norm, setup)
        name = unique_name() if fields.step is None else None
        return await Step(session, birth, fields, gradient, name).run()


async def step_streamed(
    session: Session, state: State, fields: RawFields, selection: Selection, request: Request
) -> Answer:
    """A raw body. A long one is stored and worked on while the rest of it arrives."""
    setup = state.setup
    itemsize = setup.layout.dtype.itemsize
    if selection.size * itemsize <= INLINE_BYTES:
        vector = Vector.blank(selection, setup.wire)
        await request.read(vector.raw())
        vector.decode(0, selection.size)
        return await step_whole(session, state, fields, vector, request)
    await setup.load_kernels()
    upload = Upload(session, state, selection, CHUNK_BYTES // itemsize, unique_name())
    request.hold(upload.reservation)
    async with upload.payload:
        for index in range(upload.count):
            await upload.receive(index, request.read)
            await upload.preview(index, fields, fields.clip_norm)
        return await Step(
            session, upload.birth, fields, await upload.finish(request.release), upload.tag
        ).run()


class Intake:
    """Each caller's step in parts, between its requests. The store has the parts too."""

    def __init__(self) -> None:
        self._uploads: dict[tuple[SessionKey, str | None], Upload] = {}

    async def upload(
        self, session: Session, state: State, fields: RawFields, selection: Selection
    ) -> Upload:
        """The upload that these fields name, which takes the place of the caller's last one."""
        caller, tag = (session.key, fields.worker), _tag(state, fields, selection)
        if (last := self._uploads.get(caller)) and last.tag == tag:
            return last
        await state.setup.load_kernels()
        while (last := self._uploads.get(caller)) and last.tag != tag:
            await self._uploads.pop(caller).abandon()
        if last is None:
            last = self._uploads[caller] = Upload(
                session, state, selection, fields.part_size or 0, tag
            )
        return last

    async def commit(
        self,
        session: Session,
        state: State,
        fields: RawFields,
        selection: Selection,
        request: Request,
    ) -> Answer:
        caller, tag = (session.key, fields.worker), _tag(state, fields, selection)
        birth, last = state.ledger.birth, self._uploads.get(caller)
        if not (last and last.tag == tag and last.is_complete):
            with suppress(PartsMissing):  # It was not committed before.
                return await Step(session, birth, fields, None, tag).run()
        upload = await self.upload(session, state, fields, selection)
        del self._uploads[caller]
        request.hold(upload.reservation)
        async with upload.payload:
            return await Step(
                session, birth, fields, await upload.finish(request.release), tag
            ).run()

    async def drop_stalled(self, since: float) -> None:
        await self._drop([c for c, upload in self._uploads.items() if upload.touched_at < since])

    async def drop_session(self, key: SessionKey) -> None:
        await self._drop([caller for caller in self._uploads if caller[0] == key])

    async def _drop(self, callers: list[tuple[SessionKey, str | None]]) -> None:
        for upload in [self._uploads.pop(caller) for caller in callers]:
            await upload.abandon()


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
