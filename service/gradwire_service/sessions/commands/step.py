"""Steps: take the gradient in, run the command, and wait for other workers if need be."""

import asyncio
import time
from operator import attrgetter
from typing import Protocol

from msgspec.structs import replace

from gradwire.protocol.errors import Invalid
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.config.fields import RawFields, StepFields
from gradwire_service.sessions.machine.commands import (
    Acknowledgement,
    Gradient,
    Step,
    StepResult,
    Wait,
)
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.wiring import RawForm
from gradwire_service.sessions.records.repeats import RequestKey
from gradwire_service.sessions.records.tokens import Proof
from gradwire_service.sessions.replica.memory import Reservation
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.sessions.replica.payloads import Payload
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.threads import load_kernels, offload
from gradwire_service.sessions.replica.transaction import Transaction
from gradwire_service.sessions.replica.uploads import Upload
from gradwire_service.store import CHUNK_BYTES, INLINE_BYTES

# A resend may choose anew whether to wait.
_field_values = attrgetter(*(name for name in StepFields.model_fields if name != "wait"))


class Request(Protocol):
    """What a step needs of the request that carries it."""

    @property
    def is_connected(self) -> bool:
        """False once the caller has hung up."""

    @property
    def proof(self) -> Proof | None:
        """The session's token that it came with, if not with its owner's."""

    async def read(self, into: memoryview) -> None:
        """The next bytes of the body."""

    def hold(self, reservation: Reservation) -> None:
        """Release this once the reply has gone."""

    def make_room(self, nbytes: int) -> None:
        """Hold at least this much in all, or raise `Overloaded`."""

    def release(self) -> None:
        """Release all that is held, now."""

    def request_key(self, content: object) -> RequestKey | None:
        """The request's Idempotency-Key, for one that asks for `content`."""


class Stepping:
    """One request's step. Give it a gradient, then ask for its `result`.

    Those are two calls so that the request's arrays are freed while a round is open.
    """

    def __init__(self, session: HotSession, state: State, request: Request) -> None:
        """`state` is the one whose layout the request is read by."""
        self.session, self.state, self._request = session, state, request
        self._wait_seconds = self._first_wait_at = 0.0

    @property
    def may_get_params(self) -> bool:
        setup = self.state.setup
        return bool(self.state.search or setup.goal) or not setup.policy.gives_deltas

    @property
    def seconds(self) -> dict[str, float]:
        return {"wait": self._wait_seconds, "commit": self.transaction.commit_seconds}

    async def take_whole(self, fields: StepFields, vector: Vector) -> None:
        """A gradient that is in memory already."""
        setup, packed = self.state.setup, vector.packed
        async with self.session.payload() as payload:
            await payload.add(vector.stored_arrays())
            if payload.section_chunks:
                await asyncio.sleep(0)  # Let them go out, to be stored while the step is decided.
            await load_kernels(setup)
            norm = await offload(packed.values.nbytes, setup.norm(packed).finish)
            name = unique_name() if fields.step is None else None
            await self.submit(
                fields, Gradient(vector, payload.fingerprint, norm, setup), payload, name
            )

    async def take_raw(self, fields: RawFields, form: RawForm) -> None:
        """A raw body. A long one is stored and previewed while the rest of it arrives."""
        setup, request, selection = self.state.setup, self._request, form.selection
        itemsize = setup.layout.dtype.itemsize
        if selection.size * itemsize <= CHUNK_BYTES:  # One part has no others to overlap with.
            return await self._take_at_once(fields, form)
        await load_kernels(setup)
        async with self.session.payload() as payload:
            part_size = CHUNK_BYTES // itemsize if form.is_divisible else selection.size
            upload = Upload(self.session, self.state, form, part_size, unique_name(), payload)
            request.hold(upload.reservation)
            for index in range(upload.count):
                await upload.receive(index, request.read)
                await upload.preview(index, fields)
            return await self.take_upload(fields, upload)

    async def take_upload(self, fields: RawFields, upload: Upload) -> None:
        await self.submit(fields, await upload.finish(), upload.payload, upload.tag)

    async def take_slices(self, fields: RawFields, form: RawForm, tag: str) -> None:
        """An upload whose parts went to the slices of a sharded session."""
        raise Invalid("This session has no shards. Leave replicas out.")

    async def submit(
        self,
        fields: StepFields,
        gradient: Gradient | None,
        payload: Payload | None,
        upload: str | None,
    ) -> None:
        """Run until the gradient is stored or refused. Without one, ask what came of `upload`."""
        session, request = self.session, self._request
        fingerprint = gradient.fingerprint if gradient else None
        zeros = self.state.setup.wiring.maker_of_zeros(gradient.vector) if gradient else None
        # A step in parts that is sent again has a new upload id, and its commit has no body.
        content = None if getattr(fields, "upload", None) else fingerprint
        key = request.request_key([content, *_field_values(fields)])
        limits, epoch = session.replica.limits, self.state.ledger.epoch
        step = Step(
            fields,
            gradient,
            fingerprint,
            zeros,
            upload,
            limits=limits,
            key=key,
            epoch=epoch,
            proof=request.proof,
        )
        self.can_be_resent = bool(fields.step is not None or fields.stamp or key)
        self.transaction = self._transaction(payload)
        result = await self.transaction.run(step)
        if isinstance(result, Wait) and result.needs_gradient:
            # The session's own memory allows for `count` waiting gradients.
            workers = session.state.setup.settings.workers
            places = (workers and workers.count) or 0
            with session.replica.in_flight.waiting_place(session.key, places) as has_place:
                if has_place:
                    request.release()
                while isinstance(result, Wait):
                    result = await self._run_after(result, step)
        self._result, self._step = result, replace(step, gradient=None)
        self.transaction.payload = None

    async def result(self) -> StepResult | Acknowledgement:
        result = self._result
        while isinstance(result, Wait):
            # Release this request's memory while it waits, or those it waits for could get 429.
            self._request.release()
            result = await self._run_after(result, self._step)
        return result

    async def _take_at_once(self, fields: RawFields, form: RawForm) -> None:
        setup, selection = self.state.setup, form.selection
        if form.coding:
            await load_kernels(setup)
        if (nbytes := selection.size * setup.layout.dtype.itemsize) > INLINE_BYTES:
            in_flight = self.session.replica.in_flight
            self._request.hold(in_flight.reserve(setup.wiring.step_bytes(selection)))
        vector = form.blank()
        await self._request.read(vector.raw())
        if form.coding:
            await offload(nbytes, vector.decode, 0, selection.size)
        await self.take_whole(fields, vector)

    def _transaction(self, payload: Payload | None) -> Transaction:
        return Transaction(self.session, payload, self._request.make_room)

    async def _run_after(self, wait: Wait, step: Step) -> StepResult | Acknowledgement | Wait:
        began = time.monotonic()
        self._first_wait_at = self._first_wait_at or began
        await self.session.wait(wait.seconds)
        self._wait_seconds += (ended := time.monotonic()) - began
        waited, is_connected = ended - self._first_wait_at, self._request.is_connected
        step = replace(step, waited=waited, is_connected=is_connected)
        return await self.transaction.run(step, allow_stale=True)
