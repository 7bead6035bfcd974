"""One request's dealings with a sharded session's slices, wherever they are."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from msgspec import msgpack

from gradwire.protocol.errors import GradwireError, Invalid, LostData
from gradwire_service.sessions.arrays import slicing
from gradwire_service.sessions.machine.apply import apply, image_in, marks_loss
from gradwire_service.sessions.machine.decide.edits import restoring_slice
from gradwire_service.sessions.machine.shards import questions
from gradwire_service.sessions.machine.shards.asking import SlicedTensors
from gradwire_service.sessions.machine.shards.questions import Question
from gradwire_service.sessions.machine.shards.setups import ShardedSetup, SliceSetup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.replica.outdated import Outdated
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.shards import errands
from gradwire_service.sessions.replica.shards.errands import Answer, Errand, Offer, Propose
from gradwire_service.sessions.replica.shards.slice_session import SliceSession
from gradwire_service.sessions.replica.threads import offload

if TYPE_CHECKING:
    from gradwire_service.sessions.replica.shards.shards import Shards

T = TypeVar("T")
_read_answer = msgpack.Decoder(Answer).decode
_decoder_of = cache(msgpack.Decoder)
_UNANSWERED = object()


class Coordinator:
    """It runs under the session's lock. Each slice is asked at its keeper, or else here.

    A slice's keeper is the replica that the caller sent that slice's parts to.

    Attributes:
        offers: A gradient that came whole to this replica, in slices.
        upload: Or the worker and the tag of one that went to the keepers.
    """

    def __init__(self, shards: "Shards", session: HotSession) -> None:
        self._shards, self._session, self._memory = shards, session, shards.memory_of(session)
        self.offers: Sequence[Offer] = ()
        self.upload: tuple[str | None, str] | None = None
        self.gives_values = True
        self._keepers: list[str] = []
        self._slices: dict[int, SliceSession] = {}
        self._has_raced = False

    def use_keepers(self, addresses: Sequence[str]) -> None:
        """The caller will fetch the result from them too. Later requests may ask them as well."""
        self._memory.keepers = self._keepers = list(addresses)
        self.gives_values = False

    def unanswered(self, state: State) -> State:
        """The state for `decide`, whose questions then go to `ask`."""
        tensors = SlicedTensors(state.setup, gives_values=self.gives_values)
        commit, latest = self._memory.latest
        if commit == state.commit:  # All of a round's workers need this.
            tensors.hear(questions.Latest(), latest)
        return state._replace(loaded=tensors)

    async def ask(self, state: State, question: Question[Any]) -> None:
        tensors = cast(SlicedTensors, state.tensors)
        subject: questions.Subject | None = getattr(question, "subject", None)
        try:
            if isinstance(question, questions.Values):
                answers = await self.values(state, question.of)
            else:
                answers = await self.run(state, question, bool(subject and not subject.is_round))
        except Invalid as refusal:
            tensors.hear_refusal(question, refusal.detail)
            return
        tensors.hear(question, answers)
        if isinstance(question, questions.Latest):
            self._memory.latest = state.commit, answers

    async def propose(self, state: State, event: Event) -> None:
        """Store the event in every slice's journal. It is then safe for the session to commit."""
        if self._has_raced:
            await self._shards.pauses.end(self._session.key)
        await self._shards.pauses.wait(self._session.key)
        if image_in(event):
            return await self._restore(state, event)
        if marks_loss(event):
            return await self._mark_loss(state, event)
        setup, vector = cast(ShardedSetup, state.setup), event.vector
        if vector and not (self.offers or self.upload):
            self.offers = [Offer(slicing.cut(vector, setup.layout_of(s))) for s in setup.shards]
        last = event.prepared if isinstance(event.prepared, questions.OfUpdate) else None
        await self.run(state, Propose(formats.write(event), event.commit, last), bool(vector))
        event.vector = None
        return None

    async def values(self, state: State, of: str) -> list[Any]:
        return await self._read_here(partial(self.run, state, questions.Values(of), is_here=True))

    async def visit(self, state: State, look: Callable[[State], object]) -> None:
        """Show `look` each slice in turn at this replica, all at the state's commit."""

        async def on_thread(own: State) -> None:
            await offload(own.setup.nbytes, look, own)

        async def each() -> None:
            for shard in cast(ShardedSetup, state.setup).shards:
                await errands.visit(self.slice_of(state, shard), state.commit, on_thread)

        await self._read_here(each)

    async def run(
        self,
        state: State,
        question: Question[T],
        needs_gradient: bool = False,
        is_here: bool = False,
    ) -> list[T]:
        """Each slice's answer. If some refuse, this raises the first of their errors."""
        shards, upload = cast(ShardedSetup, state.setup).shards, needs_gradient and self.upload
        offers = self.offers if needs_gradient else ()
        keepers = [] if is_here or offers else self._keepers or self._memory.keepers
        todo = [
            Errand(self.slice_of(state, s).key, state.commit, question, upload or None)
            for s in shards
        ]
        calls = {
            shard: asyncio.create_task(self._call(address, todo[shard]))
            for shard, address in zip(shards, keepers, strict=False)
            if address not in ("", self._shards.address)
        }
        if calls:
            await asyncio.sleep(0)  # Let them go out before the work here begins.
        answers: dict[int, Any] = {}
        try:
            for shard in sorted(shards, key=calls.__contains__):
                answer = await calls[shard] if shard in calls else _UNANSWERED
                if answer is _UNANSWERED:
                    if shard in calls:
                        keepers[shard] = ""
                    offer = offers[shard] if offers else None
                    answer = await errands.run(self._session.replica, todo[shard], offer)
                answers[shard] = answer
        finally:
            for call in calls.values():
                if not (call.cancel() or call.cancelled()):
                    call.exception()
        return [answers[shard] for shard in shards]

    def slice_of(self, state: State, shard: int) -> SliceSession:
        """They are held, so that one which leaves memory between two questions keeps its noise."""
        self._slices[shard] = found = self._shards.slice_of(self._session.key, state, shard)
        return found

    async def _call(self, address: str, errand: Errand) -> Any:
        reply = await self._shards.exchange.call(address, msgpack.encode(errand))
        if reply is None or (answer := _read_answer(reply)).is_declined:
            return _UNANSWERED
        if answer.problem:
            raise GradwireError.from_problem(answer.problem)
        if answer.is_outdated:
            raise Outdated
        return _decoder_of(errand.question.answer).decode(answer.value)

    async def _read_here(self, read: Callable[[], Awaitable[T]]) -> T:
        """If other replicas commit faster than all the slices can be read, ask them to wait."""
        key, pauses = self._session.key, self._shards.pauses
        renewal = pauses.renewing(key) if self._has_raced else None
        try:
            result = await read()
        except Outdated:
            self._has_raced = True
            await pauses.begin(key)
            raise
        finally:
            if renewal:
                renewal.cancel()
        if self._has_raced:
            await pauses.end(key)
        return result

    async def _restore(self, state: State, event: Event) -> None:
        whole = cast(ShardedSetup, cast(State, event.prepared).setup)
        for shard in whole.shards:
            nbytes = (setup := SliceSetup(whole, shard)).state_bytes

            async def make(_: State, setup: SliceSetup = setup) -> Event:
                return await offload(setup.nbytes, restoring_slice, event, setup)

            with self._session.replica.in_flight.reserve(nbytes):
                session = self.slice_of(state, shard)
                try:
                    await errands.propose(session, state.commit, event.commit, make, nbytes=nbytes)
                except LostData:
                    before = State(SliceSetup(cast(ShardedSetup, state.setup), shard), state.ledger)
                    await session.start_over(state.commit, apply(before, await make(before)).state)

    async def _mark_loss(self, state: State, event: Event) -> None:
        """A slice that cannot go back with its session stays lost, until a restore replaces it."""
        question = Propose(formats.write(event), event.commit, None)
        for shard in cast(ShardedSetup, state.setup).shards:
            errand = Errand(self.slice_of(state, shard).key, state.commit, question)
            with suppress(LostData):
                await errands.run(self._session.replica, errand)
