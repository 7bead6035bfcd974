"""The one place where a command meets the store: decide, append, and only then take effect.

A hot copy is only a cache. So an event is appended on condition that the store's head is still the
copy's. If it is not, the copy catches up and the command is decided again. There is no lock between
replicas, and no leader.
"""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from gradwire.protocol.errors import Overloaded, Refused, TooLarge, Unavailable
from gradwire_service.sessions.machine.apply import apply, image_in, marks_loss
from gradwire_service.sessions.machine.commands import Answer, Command, Commit, MarkLoss, Wait
from gradwire_service.sessions.machine.decide import decide, effort
from gradwire_service.sessions.machine.decide.edits import lost_data, no_change
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.shards.questions import Unanswered
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.replica.outdated import Outdated
from gradwire_service.sessions.replica.pages import bytes_of
from gradwire_service.sessions.replica.payloads import Payload
from gradwire_service.sessions.replica.session import MOST_ATTEMPTS, HotSession
from gradwire_service.sessions.replica.threads import Arguments, offload

if TYPE_CHECKING:
    from gradwire_service.sessions.replica.shards.coordinator import Coordinator

T = TypeVar("T")
logger = logging.getLogger("gradwire")


class Transaction:
    """One request's dealings with a session. Its answers reflect the latest commit in the store."""

    def __init__(
        self,
        session: HotSession,
        payload: Payload | None = None,
        make_room: Callable[[int], None] | None = None,
        slices: "Coordinator | None" = None,
    ) -> None:
        """`payload` is for the command's own vector, and `make_room` reserves a reply's memory."""
        self._session, self.payload, self._make_room = session, payload, make_room
        self.has_committed = False
        self.commit_seconds = 0.0
        self._slices = slices
        self._rest: Command[Any]

    @property
    def slices(self) -> "Coordinator":
        """For a sharded session."""
        self._slices = self._slices or self._session.replica.shards.coordinator(self._session)
        return self._slices

    async def run(self, command: Command[T], allow_stale: bool = False) -> T | Wait:
        """Carry out a command, up to its reply or until it must wait."""
        self._rest = command
        try:
            result: T | Wait = await self.run_at_head(
                lambda state: self.carry_out(self._rest, state), allow_stale=allow_stale
            )
        finally:
            del self._rest  # Or a request that waits for its round would still hold its gradient.
        return result

    async def run_at_head(
        self,
        action: Callable[[State], Awaitable[T]],
        tensors: bool = True,
        allow_stale: bool = False,
    ) -> T:
        """Run `action` under the session's lock, and again if the store has newer commits.

        With `allow_stale`, a result that committed nothing is not checked against the store.
        """
        session = self._session
        async with session:
            is_fresh = await session.prepare(tensors)
            for _ in range(MOST_ATTEMPTS):
                if session.last_known:
                    await self._report_any_loss(session.last_known)
                head, refusal, is_outdated = session.head, None, False
                try:
                    result = await action(session.state)
                    is_fresh |= allow_stale or head != session.head
                except Refused as error:
                    refusal = error.with_traceback(None)  # Its frames hold the old tensors.
                except Outdated:
                    is_fresh, is_outdated = False, True
                if is_fresh or not (await session.catch_up(tensors) or is_outdated):
                    if refusal:
                        raise refusal
                    return result
                is_fresh = True
        raise Unavailable("Other replicas kept changing this session. Send the request again.")

    def for_reply(self, reserve: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """A 4xx says that nothing changed. So once something has, a lack of room is a 503."""
        try:
            reserve(*arguments)
        except (Overloaded, TooLarge) as refusal:
            self._lack_room(refusal)

    def _lack_room(self, refusal: Overloaded | TooLarge) -> NoReturn:
        if not self.has_committed:
            raise refusal
        detail = f"The step may be stored, but its reply does not fit. {refusal.detail}"
        raise Unavailable(detail, **refusal.facts) from None

    async def carry_out(self, command: Command[Any], state: State) -> Any:
        """For an action of `run_at_head`."""
        session = self._session
        while True:
            is_sharded = state.setup.is_sharded
            decision = await (self._ask_and_decide if is_sharded else self._decide)(command, state)
            if not isinstance(decision, Commit):
                return decision
            began, decision.event.commit = time.perf_counter(), session.writer.next_commit()
            if is_sharded:
                state = await self._store_with_slices(state, decision)
            else:
                if (pauses := session.replica.shards.pauses).are_any:
                    await pauses.wait(session.key)
                state = await self.store(state, decision)
            self.has_committed = True
            self.commit_seconds += time.perf_counter() - began
            if decision.reply:
                return decision.reply(state)
            await session.settled()
            if decision.then:  # After a lost race, go on from here and not from the start.
                command = self._rest = decision.then

    async def _ask_and_decide(self, command: Command[Any], state: State) -> Any:
        """Decide again whenever that has had to stop for answers from the session's slices."""
        state = self.slices.unanswered(state)
        while True:
            try:
                return await self._decide(command, state)
            except Unanswered as stop:
                question = stop.question
            try:
                await self.slices.ask(state, question)
            except Overloaded as refusal:
                self._lack_room(refusal)

    async def _decide(self, command: Command[Any], state: State) -> Any:
        """A `Commit`, a `Wait`, or else the reply."""
        now = self._session.now()
        decision = await offload(effort(state, command, now), decide, state, command, now)
        if isinstance(decision, Wait):
            return decision
        if decision.reply_bytes and self._make_room:
            self.for_reply(self._make_room, decision.reply_bytes)
        if isinstance(decision, Answer):
            return await offload(decision.reply_bytes, decision.make)
        return decision

    async def store(self, state: State, decision: Commit) -> State:
        """The next state, whose tensors catch up while the reply is on its way."""
        session, event = self._session, decision.event
        transition, payloads = apply(state, event), []
        event.code = transition.work and transition.state.setup.plugins.code
        if event.vector:
            assert self.payload
            if not self.payload.sections:
                await self.payload.add(event.vector.stored_arrays())
            payloads.append(self.payload)
        if event.arrays or event.history:
            async with session.payload() as recorded:
                await recorded.add(event.arrays)
                if event.history:
                    recorded.attach(await session.archive().pages_for(event.history))
                await session.append(event, transition, [*payloads, recorded], decision.wake)
        else:
            await session.append(event, transition, payloads, decision.wake)
        return transition.state

    async def _store_with_slices(self, state: State, decision: Commit) -> State:
        """A slice can drop a proposal only once the session has committed something later.

        So after a failure, a small event must get through first. Otherwise each resend would leave
        its arrays on the nodes that work, until they had no room for any proposal at all.
        """
        session, event = self._session, decision.event
        if session.has_dead_proposals and not (marks_loss(event) or image_in(event)):
            event = no_change(state, session.now())
            event.commit = decision.event.commit
        try:
            async with await self._within_quota(state, event):
                await self.slices.propose(state, event)
                state = await self.store(
                    state, decision if event is decision.event else Commit(event)
                )
        except (Unavailable, TooLarge) as error:
            session.has_dead_proposals = True
            if isinstance(error, Overloaded):
                self._lack_room(error)
            raise
        session.has_dead_proposals = False
        if event is not decision.event:
            raise Outdated
        if decision.wake:
            session.replica.shards.wake_slices(session)
        return state

    async def _within_quota(
        self, state: State, event: Event
    ) -> AbstractAsyncContextManager[object]:
        """Refuse a sharded session's growth before any slice stores its part of it."""
        session, copy, is_restore = self._session, self._session.copy, bool(image_in(event))
        if not (
            copy and session.quota.has_quota and (is_restore or isinstance(event.prepared, Setup))
        ):
            return nullcontext()
        transition, history_bytes = apply(state, event), None
        if is_restore:
            pages = await session.archive().pages_for(event.history) if event.history else []
            history_bytes = bytes_of(pages)
        need = copy.needs_after(event, transition)[1] or copy.need
        return session.quota.holding(copy, transition.state, need, history_bytes)

    async def _report_any_loss(self, check: MarkLoss) -> None:
        """After the session is loaded afresh: raise `LostData` if the store has gone back."""
        session, is_lost = self._session, True
        with suppress(Outdated):  # Then the next transaction tries again.
            is_lost = await self.carry_out(check, session.state)
            session.last_known = None
        if is_lost:
            logger.error("The store lost commits of a session.", extra={"session": session.key.id})
            session.hear_news()
            raise lost_data()


async def run(session: HotSession, command: Command[T], payload: Payload | None = None) -> T:
    """For the commands that never wait."""
    return cast(T, await Transaction(session, payload).run(command))


async def current(session: HotSession, allow_stale: bool = False) -> State:
    """The session without its tensors, so that holding on to it holds no memory."""
    if allow_stale and session.copy and not session.is_behind:
        return State(session.state.setup, session.state.ledger)

    async def action(state: State) -> State:
        return State(state.setup, state.ledger)

    return await Transaction(session).run_at_head(action, tensors=False)


async def read_once(
    session: HotSession, action: Callable[[State], Awaitable[T]], tensors: bool = True
) -> T:
    """For an action that is costly: catch up first, instead of checking afterwards."""
    session.is_behind = True
    return await Transaction(session).run_at_head(action, tensors, allow_stale=True)
