"""A raw gradient that arrives in parts. Each is stored, hashed and previewed as it comes.

A large plain body takes the same way, cut into parts by the service.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

import msgspec
from xxhash import xxh3_64, xxh3_64_hexdigest

from gradwire.protocol.errors import Conflict, Invalid, PartsMissing, Unavailable
from gradwire.protocol.layout import Selection
from gradwire_service.sessions import outcomes
from gradwire_service.sessions.events import Terms
from gradwire_service.sessions.norms import Norm
from gradwire_service.sessions.payloads import Payload, Pieces, chunks_of, cut
from gradwire_service.sessions.requests import Received, StepFields
from gradwire_service.sessions.session import Session
from gradwire_service.sessions.state import State
from gradwire_service.sessions.threads import offload
from gradwire_service.sessions.vectors import VALUES, Vector
from gradwire_service.store import ChunkMissing

Reader = Callable[[memoryview], Awaitable[None]]

_STRAGGLER_SECONDS = 2.0  # A part that another replica has answered may still be on its way.


def basis_of(head: str | None, terms: Terms) -> str:
    """Names all that a delta depends on, besides its gradient."""
    return xxh3_64_hexdigest(msgspec.json.encode((head, terms), order="sorted"))


class Upload:
    def __init__(
        self,
        session: Session,
        state: State,
        selection: Selection,
        part_size: int,
        tag: str,
        payload: Payload,
    ) -> None:
        """`tag` names the upload in the store, and tells it from every other."""
        self.tag = tag
        self.birth = state.ledger.birth
        self.count = math.ceil(selection.size / part_size)
        self.basis: str | None = None
        self.reservation = session.host.in_flight.reserve_step(selection, bool(state.setup.wire))
        self.vector = Vector.blank(selection, state.setup.wire)
        self.payload = payload
        self._session, self._setup, self._part_size = session, state.setup, part_size
        self._claimed: set[int] = set()
        self._arrived: set[int] = set()
        self._in_order = 0
        self._hash = xxh3_64()
        self._norm = Norm(state.setup, self.vector.packed)
        self._has_begun = False
        # The other parts may go to a replica that dies, or that then hears no more of this upload.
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
        self.payload.stage(self._pieces(index))
        await self._take(index)

    async def preview(
        self, index: int, fields: StepFields, clip_norm: float | None
    ) -> Vector | None:
        """The deltas, with this part's worked out, if the session allows that."""
        if self._has_begun and self.basis is None:
            return None

        async def attempt(state: State) -> Vector | None:
            if not self._has_begun:
                self._begin(state, fields, clip_norm)
            if (update := state.previews.get(self.payload)) is None:
                return None
            start, stop = self.span(index)
            await offload(4 * (stop - start), update.preview, start, stop)
            return update.deltas if update.finite else None

        if (fields.step or 0) > (await self._session.current(trust=True)).ledger.step:
            self._session.hear_news()
        return await self._session.transact(attempt, trust=True)

    async def finish(self) -> Received:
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
        await self.payload.add({k: v for k, v in self.vector.sections().items() if k != VALUES})
        checked_bytes = self.vector.packed.values.nbytes * self._setup.has_averages
        norm = await offload(checked_bytes, self._norm.finish)
        return Received(self.vector, self.payload, norm, self._setup)

    def release(self) -> None:
        self.reservation.release()
        if copy := self._session.copy:
            copy.state.previews.pop(self.payload, None)

    def _begin(self, state: State, fields: StepFields, clip_norm: float | None) -> None:
        self._has_begun, setup, ledger = True, state.setup, state.ledger
        is_next = ledger.birth == self.birth and fields.step in (None, ledger.step)
        unscaled = fields.weight == 1 or (fields.weight and setup.settings.reduce == "mean")
        knows_clip = setup.clip_norm is None or clip_norm is not None
        if not (setup.previews and is_next and unscaled and knows_clip and not ledger.window.count):
            return
        try:
            options, lossy = setup.options_by_rule(fields), self.vector.coded is not None
            terms = outcomes.terms_for(state, options, clip_norm or 0.0, lossy)
            state.previews[self.payload] = state.tensors.update(self.vector, terms)
        except Invalid:
            return  # The commit will say why.
        self.basis = basis_of(self._session.head, terms)

    async def _fetch(self, index: int) -> bool:
        if index in self._claimed:
            return False
        self._claimed.add(index)
        journal, key = self._session.host.journal, self._session.key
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
