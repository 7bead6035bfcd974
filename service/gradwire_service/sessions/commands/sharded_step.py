"""How a sharded session's gradient comes in: whole, or as slices that went to several replicas."""

import math
import sys
from contextlib import AsyncExitStack, suppress
from typing import cast

from xxhash import xxh3_64_hexdigest

from gradwire.protocol.errors import Invalid, PartsMissing
from gradwire.protocol.layout import Selection
from gradwire_service.sessions.arrays import slicing
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.commands.step import Request, Stepping
from gradwire_service.sessions.config.fields import RawFields, StepFields
from gradwire_service.sessions.machine.commands import Gradient
from gradwire_service.sessions.machine.shards.setups import ShardedSetup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.wiring import RawForm
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.sessions.replica.payloads import Payload
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.shards.errands import Finish, Offer
from gradwire_service.sessions.replica.threads import load_kernels, offload
from gradwire_service.sessions.replica.transaction import Transaction
from gradwire_service.sessions.replica.uploads import Upload

_OF_AN_UPLOAD = {"worker", "part_size", "skip", "exact", "rows"}


def stepping_for(session: HotSession, state: State, request: Request) -> Stepping:
    return (ShardedStepping if state.setup.is_sharded else Stepping)(session, state, request)


class ShardedStepping(Stepping):
    def __init__(self, session: HotSession, state: State, request: Request) -> None:
        super().__init__(session, state, request)
        self._setup = cast(ShardedSetup, state.setup)
        self._slices = session.replica.shards.coordinator(session)

    async def take_whole(
        self, fields: StepFields, vector: Vector, upload: str | None = None
    ) -> None:
        setup, slices = self._setup, self._slices
        await load_kernels(setup)
        async with AsyncExitStack() as stack:
            stack.callback(setattr, slices, "offers", ())
            slices.offers, fingerprints = [], []
            for shard in setup.shards:
                piece = slicing.cut(vector, setup.layout_of(shard))
                payload = slices.slice_of(self.state, shard).payload()
                await (await stack.enter_async_context(payload)).add(piece.stored_arrays())
                slices.offers.append(Offer(piece, payload))
                fingerprints.append(payload.fingerprint)
            norm = await offload(vector.nbytes, setup.norm(vector.packed).finish)
            name = upload or (unique_name() if fields.step is None else None)
            await self.submit(
                fields, Gradient(vector, _joined(fingerprints), norm, setup), None, name
            )

    async def take_raw(self, fields: RawFields, form: RawForm) -> None:
        await self._take_at_once(fields, form)

    async def take_upload(self, fields: RawFields, upload: Upload) -> None:
        await self.take_whole(fields, (await upload.finish()).vector, upload.tag)

    async def take_slices(self, fields: RawFields, form: RawForm, tag: str) -> None:
        addresses, slices = (fields.replicas or "").split(","), self._slices
        if len(addresses) != len(self._setup.shards):
            raise Invalid(
                f"replicas has {len(addresses)} entries and the session has "
                f"{len(self._setup.shards)} slices. Give one, which may be empty, for each."
            )
        slices.use_keepers(addresses)
        slices.upload = fields.worker, tag
        member = self.state.ledger.members.get(fields.worker or "")
        if member and member.latest and member.latest.upload == tag:
            with suppress(PartsMissing):
                return await self.submit(fields, None, None, tag)
        try:
            finish = Finish(fields.model_dump(include=_OF_AN_UPLOAD))
            received = await slices.run(self.state, finish, needs_gradient=True)
        except PartsMissing:  # Perhaps another replica has committed it.
            return await self.submit(fields, None, None, tag)
        culprit = next((each.culprit for each in received if each.culprit), None)
        norm = min(math.hypot(*(each.norm for each in received)), sys.float_info.max)
        fingerprint = _joined([each.fingerprint for each in received])
        vector, whole = slicing.outline(*form), form.selection
        if fields.rows:
            rows = dict.fromkeys(received[0].sparse, whole.tensors[:0])
            vector = slicing.outline(Selection(whole.layout, whole.tensors, rows))
        if any(each.sparse != received[0].sparse for each in received):
            raise Invalid("Each slice's file must list the rows of the same tensors, even if none.")
        gradient = Gradient(
            vector, fingerprint, math.inf if culprit else norm, self._setup, culprit
        )
        return await self.submit(fields, gradient, None, tag)

    def _transaction(self, payload: Payload | None) -> Transaction:
        make_room = self._request.make_room if self._slices.gives_values else None
        return Transaction(self.session, None, make_room, self._slices)


def _joined(fingerprints: list[str]) -> str:
    return xxh3_64_hexdigest(" ".join(fingerprints).encode())
