"""A raw gradient that arrives in parts. Each is stored, hashed and previewed as it comes.

A large plain body takes the same way, cut into parts by the service.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_64

from gradwire.protocol.errors import Conflict, GradwireError, PartsMissing, Unavailable
from gradwire.protocol.layout import Packed
from gradwire.protocol.spans import Spans
from gradwire_service.sessions.arrays.vectors import VALUES, Vector
from gradwire_service.sessions.config.fields import RawFields
from gradwire_service.sessions.machine import forecast
from gradwire_service.sessions.machine.commands import Gradient
from gradwire_service.sessions.machine.forecast import Share
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.wiring import RawForm
from gradwire_service.sessions.replica.payloads import Payload, chunks_of, cut
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.sessions.replica.transaction import Transaction, current
from gradwire_service.store import ChunkMissing

Reader = Callable[[memoryview], Awaitable[None]]

_STRAGGLER_SECONDS = 2.0  # A part that another replica has answered may still be on its way.
_HASHED_AT_ONCE = 2  # Parts. More would stall other requests, so `finish` does the rest.
_SUMMED_AT_ONCE = 1 << 22  # Bytes. Up to this, a norm costs less in one call than part by part.


class PartPreview(NamedTuple):
    """The values of `vector` from `start` to `stop`, which are final if the basis holds."""

    vector: Vector
    start: int
    stop: int
    basis: str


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
        if state.setup.wiring.has_seams(form.selection):
            part_size = form.selection.size
        self.count = math.ceil(form.selection.size / part_size) or 1
        self.gradient: Gradient | None = None
        """Once it is finished."""
        self._finishing = asyncio.Lock()
        self.share: Share | None = None
        """What it is expected to count as, once a part has said so. Its forecast goes with it."""
        self.reservation = session.replica.in_flight.reserve_upload(
            state.setup.wiring.step_bytes(form.selection)
        )
        self.vector = form.blank()
        self.payload = payload
        self._session, self._setup, self._part_size = session, state.setup, part_size
        self._claimed: set[int] = set()
        self._arrived = Spans()
        self._in_order = 0
        self._hash = xxh3_64()
        self._norm = state.setup.norm(self.vector.packed)
        self._has_begun = self._has_forecast = False
        self._pieces = [
            cut(f"{tag}.{index}", self.vector.raw(*self.span(index))) for index in range(self.count)
        ]
        """The chunks in which each part is stored."""
        # Renew every part from here, since a replica that staged some of them may die.
        payload.keep(name for part in self._pieces for name, _ in part)

    @property
    def is_complete(self) -> bool:
        return self.has(0, self.vector.packed.selection.size)

    def has(self, start: int, stop: int) -> bool:
        return not self._arrived.missing(start, stop)

    def is_latest_of(self, worker: str | None) -> bool:
        """Whether it has been committed, as this caller's latest gradient."""
        state = self._session.state
        member = state.ledger.members.get(worker if worker and state.setup.mode else "")
        return bool(member and member.latest and member.latest.upload == self.tag)

    def span(self, index: int) -> tuple[int, int]:
        start = index * self._part_size
        return start, min(start + self._part_size, self.vector.packed.selection.size)

    async def receive(self, index: int, read: Reader) -> None:
        place = self.vector.raw(*self.span(index))
        if index in self._claimed:
            await read(memoryview(repeat := bytearray(len(place))))
            if not self.has(*self.span(index)):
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
        self.payload.stage(self._pieces[index], partial(_send_soon, self._session))
        await self._take(index)

    async def preview(self, index: int, fields: RawFields) -> PartPreview | None:
        """Work out what this part does, or tell its round of it, as far as the session allows."""
        session, (start, stop) = self._session, self.span(index)
        if not self._has_begun:
            await hear_of_step(session, fields.step or 0)
            if self._setup.policy.holds_rounds:  # Do not queue behind other workers' commits.
                self._begin(fields, await current(session, allow_stale=True))
            else:
                begin = partial(self._begin_alone, fields)
                await Transaction(session).run_at_head(begin, allow_stale=True)
        if self._setup.duplex == "round":
            session.arriving.add(self)
            session.hear_of_part(start, stop)
            return None

        async def look(state: State) -> PartPreview | None:
            if not (own := self.share and state.tensors.forecasts.get(self.share)):
                self._has_forecast = False
                return None
            if (deltas := await offload(4 * (stop - start), own.work_out, start, stop)) is None:
                return None
            if state.setup.duplex == "deltas":
                return PartPreview(deltas, start, stop, own.basis)
            params = Packed(deltas.packed.selection, own.params_after(state, start, stop))
            return PartPreview(Vector(params), 0, stop - start, own.basis)

        if not self._has_forecast:
            return None
        return await Transaction(session).run_at_head(look, allow_stale=True)

    async def finish(self) -> Gradient:
        """Fetch the parts that went to other replicas."""
        async with self._finishing:
            self.gradient = self.gradient or await self._finish()
            return self.gradient

    async def _finish(self) -> Gradient:
        for index in range(self.count):
            deadline = time.monotonic() + _STRAGGLER_SECONDS
            while not self.has(*self.span(index)) and not await self._fetch(index):
                if time.monotonic() > deadline:
                    raise PartsMissing(
                        f"Part {index} of {self.count} has not arrived with this query string, "
                        "or has expired. Send the step again, with a new upload id."
                    )
                await asyncio.sleep(0.02)
        left = self.count - self._in_order
        await offload(4 * self._part_size * left, self._hash_in_order, left)
        pieces = [piece for part in self._pieces for piece in part]
        self.payload.enter(VALUES, self._hash.hexdigest(), pieces)
        await self.payload.add(
            {k: v for k, v in self.vector.stored_arrays().items() if k != VALUES}
        )
        checked_bytes = 0 if self._setup.averaged is None else self.vector.packed.values.nbytes
        norm = await offload(checked_bytes, self._norm.finish)
        return Gradient(self.vector, self.payload.fingerprint, norm, self._setup)

    def release(self) -> None:
        self.reservation.release()
        self.share = None

    def _begin(self, fields: RawFields, state: State) -> Share | None:
        """Its share, the first time only."""
        is_first, self._has_begun = not self._has_begun, True
        if not (is_first and state.ledger.epoch == self.epoch and state.setup.duplex):
            return None
        self.share = forecast.share_of(state, self.vector, fields, self.tag)
        return self.share

    async def _begin_alone(self, fields: RawFields, state: State) -> None:
        share, now = self._begin(fields, state), self._session.now().steady
        if own := share and forecast.of_one(state, share, fields, now):
            self._has_forecast = True
            if own.sum.vector is not self.vector:  # A weight or staleness scales a copy.
                nbytes = self.reservation.nbytes + own.sum.vector.nbytes
                self._session.replica.in_flight.resize(self.reservation, nbytes)

    async def _fetch(self, index: int) -> bool:
        if index in self._claimed:
            return False
        self._claimed.add(index)
        journal, key = self._session.replica.journal, self._session.key
        try:
            place = self.vector.raw(*self.span(index))
            await journal.fetch(key, chunks_of(self._pieces[index]), place)
        except ChunkMissing:
            self._claimed.discard(index)
            return False
        await self._take(index)
        return True

    async def _take(self, index: int) -> None:
        start, stop = self.span(index)
        await offload(4 * (stop - start), self.vector.decode, start, stop)
        self._arrived.add(start, stop)
        self._hash_in_order(_HASHED_AT_ONCE)

    def _hash_in_order(self, most: int) -> None:
        for index in range(self._in_order, min(self._in_order + most, self.count)):
            start, stop = self.span(index)
            if not self.has(start, stop):
                return
            self._hash.update(self.vector.raw(start, stop))
            if self.vector.packed.values.nbytes > _SUMMED_AT_ONCE:
                self._norm.advance(stop)
            self._in_order += 1


async def hear_of_step(session: HotSession, step: int) -> None:
    """A caller that is ahead of this replica's copy shows that the store has news."""
    if step > (await current(session, allow_stale=True)).ledger.step:
        session.hear_news()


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
