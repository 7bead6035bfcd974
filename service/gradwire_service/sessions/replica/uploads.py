"""A raw gradient that arrives in parts. Each is stored, hashed and previewed as it comes.

A large plain body takes the same way, cut into parts by the service.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from xxhash import xxh3_64

from gradwire.protocol.errors import Conflict, GradwireError, PartsMissing, Unavailable
from gradwire_service.sessions.arrays.vectors import VALUES, Vector
from gradwire_service.sessions.config.fields import RawFields
from gradwire_service.sessions.machine import preview
from gradwire_service.sessions.machine.commands import Gradient
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.wiring import RawForm
from gradwire_service.sessions.replica.payloads import Payload, Pieces, chunks_of, cut
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.sessions.replica.transaction import Transaction, current
from gradwire_service.store import ChunkMissing

Reader = Callable[[memoryview], Awaitable[None]]

_STRAGGLER_SECONDS = 2.0  # A part that another replica has answered may still be on its way.


class Upload:
    """A gradient on its way in. Its parts may come in any order, twice, or to other replicas."""

    def __init__(
        self,
        session: HotSession,
        state: State,
        form: RawForm,
        part_size: int,
        tag: str,
        payload: Payload,
    ) -> None:
        """`tag` names the upload in the store, and tells it from every other."""
        self.tag = tag
        self.epoch = state.ledger.epoch
        self.count = math.ceil(form.selection.size / part_size)
        self.basis: str | None = None
        self.reservation = session.replica.in_flight.reserve_upload(
            state.setup.wiring.step_bytes(form.selection)
        )
        self.vector = form.blank()
        self.payload = payload
        self._session, self._setup, self._part_size = session, state.setup, part_size
        self._claimed: set[int] = set()
        self._arrived: set[int] = set()
        self._in_order = 0
        self._hash = xxh3_64()
        self._norm = state.setup.norm(self.vector.packed)
        self._has_begun = False
        # Renew every part from here, since a replica that staged some of them may die.
        payload.keep(name for index in range(self.count) for name, _ in self._pieces(index))

    @property
    def is_complete(self) -> bool:
        return len(self._arrived) == self.count

    def span(self, index: int) -> tuple[int, int]:
        start = index * self._part_size
        return start, min(start + self._part_size, self.vector.packed.selection.size)

    async def receive(self, index: int, read: Reader) -> None:
        place = self.vector.raw(*self.span(index))
        if index in self._claimed:
            await read(memoryview(repeat := bytearray(len(place))))
            if index not in self._arrived:
                raise Unavailable(f"Part {index} is still arriving in another request.")
            if repeat != place:
                raise Conflict(f"Part {index} came before with other values. Use a new upload id.")
            return
        self._claimed.add(index)
        try:
            await read(place)
        except BaseException:
            self._claimed.discard(index)
            raise
        self.payload.stage(self._pieces(index), partial(_send_soon, self._session))
        await self._take(index)

    async def preview(self, index: int, fields: RawFields) -> Vector | None:
        """The deltas, with this part's worked out, if the session allows that."""
        if self._has_begun and self.basis is None:
            return None

        async def look(state: State) -> Vector | None:
            previews = state.tensors.previews
            if not self._has_begun:
                self._has_begun, is_same = True, state.ledger.epoch == self.epoch
                if is_same and (begun := preview.begin(state, self.vector, fields)):
                    previews[self.payload], self.basis = begun, begun.basis(state)
            if (begun := previews.get(self.payload)) is None:
                return None
            start, stop = self.span(index)
            await offload(4 * (stop - start), begun.work_out, start, stop)
            return begun.deltas if begun.is_finite else None

        if (fields.step or 0) > (await current(self._session, allow_stale=True)).ledger.step:
            self._session.hear_news()
        return await Transaction(self._session).run_at_head(look, allow_stale=True)

    async def finish(self) -> Gradient:
        """Fetch the parts that went to other replicas."""
        for index in range(self.count):
            deadline = time.monotonic() + _STRAGGLER_SECONDS
            while index not in self._arrived and not await self._fetch(index):
                if time.monotonic() > deadline:
                    raise PartsMissing(
                        f"Part {index} of {self.count} has not arrived with this query string, "
                        "or has expired. Send the step again, with a new upload id."
                    )
                await asyncio.sleep(0.02)
        pieces = [piece for index in range(self.count) for piece in self._pieces(index)]
        self.payload.enter(VALUES, self._hash.hexdigest(), pieces)
        await self.payload.add(
            {k: v for k, v in self.vector.stored_arrays().items() if k != VALUES}
        )
        checked_bytes = 0 if self._setup.averaged is None else self.vector.packed.values.nbytes
        norm = await offload(checked_bytes, self._norm.finish)
        return Gradient(self.vector, self.payload.fingerprint, norm, self._setup, self.payload)

    def release(self) -> None:
        self.reservation.release()
        if (copy := self._session.copy) and copy.state.loaded:
            copy.state.loaded.previews.pop(self.payload, None)

    async def _fetch(self, index: int) -> bool:
        if index in self._claimed:
            return False
        self._claimed.add(index)
        journal, key = self._session.replica.journal, self._session.key
        try:
            place = self.vector.raw(*self.span(index))
            await journal.fetch(key, chunks_of(self._pieces(index)), place)
        except ChunkMissing:
            self._claimed.discard(index)
            return False
        await self._take(index)
        return True

    def _pieces(self, index: int) -> Pieces:
        return cut(f"{self.tag}.{index}", self.vector.raw(*self.span(index)))

    async def _take(self, index: int) -> None:
        start, stop = self.span(index)
        await offload(4 * (stop - start), self.vector.decode, start, stop)
        self._arrived.add(index)
        while self._in_order in self._arrived:
            start, stop = self.span(self._in_order)
            self._hash.update(self.vector.raw(start, stop))
            self._norm.advance(stop)
            self._in_order += 1


def _send_soon(session: HotSession, payload: Payload) -> None:
    """Parts that a full store held back cannot wait for the commit, which may be elsewhere."""
    if payload not in session.sending:
        session.sending[payload] = asyncio.create_task(_send_held(session, payload))


async def _send_held(session: HotSession, payload: Payload) -> None:
    async def send(_: State) -> bool:
        """As far as the session's promise allows."""
        assert session.copy
        held, sent = payload.held_bytes, {*session.sent_early, payload}
        waiting = held + sum(each.staged_bytes for each in sent if each.is_open)
        if not held or waiting > session.copy.need.journal:
            return False
        await session.appender.make_room(session.copy, waiting, held)
        session.sent_early.add(payload)
        await payload.send_held()
        return True

    try:
        with suppress(GradwireError, ChunkMissing):  # The commit tries again, and says why.
            while payload.held_bytes and await Transaction(session).run_at_head(
                send, allow_stale=True
            ):
                pass
    finally:
        del session.sending[payload]
