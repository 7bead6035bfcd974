"""One session in this process: its hot copy, and the one point at which a change is committed.

The copy is only a cache. A change is decided on it and appended on condition that the store's head
is still the copy's; if not, the copy catches up and the change is decided again.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakSet, ref

from gradwire.protocol.errors import (
    GradwireError,
    LostData,
    NotFound,
    Refused,
    StoreFull,
    Unavailable,
)
from gradwire_service.sessions import events, views
from gradwire_service.sessions.appending import Appender, Outdated, Write
from gradwire_service.sessions.events import Event
from gradwire_service.sessions.footprints import in_store, sparse_bytes
from gradwire_service.sessions.limits import InFlight, Limits
from gradwire_service.sessions.names import Writer
from gradwire_service.sessions.payloads import Payload
from gradwire_service.sessions.promises import Promises
from gradwire_service.sessions.replay import HotCopy, promise_in_store
from gradwire_service.sessions.room import Room
from gradwire_service.sessions.state import State, Work
from gradwire_service.sessions.tensors import Cargo
from gradwire_service.store import ChunkMissing, Journal, Promise, Record, SessionKey

T = TypeVar("T")
logger = logging.getLogger("gradwire")

_MOST_ATTEMPTS = 100
_REREAD_SECONDS = 1.0  # Wake-ups from other replicas can be dropped.
_RECOUNT_EVENTS = 32
_NO_CARGO = Cargo()


class Memory(Protocol):
    """The `Cache`, as a session sees it."""

    def touch(self, session: "Session") -> None: ...

    def admit(self, session: "Session", tensors: int, besides: int) -> None: ...

    def count(self, session: "Session", nbytes: int) -> bool: ...

    def retire(self, session: "Session") -> None: ...


class Host(Protocol):
    """What a session needs of the process that holds it."""

    journal: Journal
    limits: Limits
    in_flight: InFlight
    room: Room
    promises: Promises
    draining: bool

    @property
    def cache(self) -> Memory: ...

    def admit(self, session: "Session", nbytes: int) -> None: ...


class _Witness(NamedTuple):
    """Where a dropped copy stood, and whether the store is known to have lost some of that."""

    birth: str
    step: int
    stamp: str
    lost: bool


class Session:
    def __init__(self, host: Host, key: SessionKey) -> None:
        self.host, self.key = host, key
        self.copy: HotCopy | None = None
        self.used_at = time.monotonic()
        self.committing_seconds = 0.0
        self._lock = asyncio.Lock()
        self._applying: asyncio.Task[None] | None = None
        self._transactions = 0
        self._appender = Appender(host.journal, host.room, host.promises, key)
        self._witness: _Witness | None = None
        self._writer = Writer()
        self._heard_at = 0.0
        self._is_behind = False
        self._waiters: set[asyncio.Event] = set()
        self._sending: dict[Payload, asyncio.Task[None]] = {}
        self._sent_early: WeakSet[Payload] | None = None

    @property
    def is_busy(self) -> bool:
        in_background = self._applying or self._appender.snapshotting
        return bool(self._transactions or self._waiters or in_background)

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        """The work that goes on after a reply."""
        tasks = self._applying, self._appender.snapshotting, *self._sending.values()
        return [task for task in tasks if task]

    @property
    def head(self) -> str | None:
        return self.copy.commit if self.copy else None

    def payload(self) -> Payload:
        return Payload(self.host.journal, self.key, self)

    async def transact(
        self, attempt: Callable[[State], Awaitable[T]], *, tensors: bool = True, trust: bool = False
    ) -> T:
        """Run `attempt` until it has seen the store's head. It may `commit`, and may run again.

        With `trust`, an attempt that commits nothing is not checked against the store.
        """
        self._transactions += 1
        try:
            async with self._lock:
                return await self._transact(attempt, tensors, trust)
        finally:
            self._transactions -= 1

    async def _transact(
        self, attempt: Callable[[State], Awaitable[T]], tensors: bool, trust: bool
    ) -> T:
        if tensors or not (self.copy and self.copy.state.loaded):
            self.host.cache.touch(self)
        await self.settled()
        fresh = self._is_behind or not self.copy or (tensors and not self.copy.state.loaded)
        if fresh:
            await self._catch_up(tensors)
        for _ in range(_MOST_ATTEMPTS):
            assert self.copy
            head = self.copy.commit
            try:
                result = await attempt(self.copy.state)
            except Outdated:
                await self._catch_up(tensors)
            except Refused:
                if fresh or not await self._catch_up(tensors):
                    raise
            else:
                if trust or fresh or head != self.head or not await self._catch_up(tensors):
                    return result
            fresh = True
        raise Unavailable("Other replicas kept changing this session. Send the request again.")

    async def current(self, *, trust: bool = False) -> State:
        """The session without its tensors. Use it before the next `await`, or it may move on."""
        if trust and self.copy and not self._is_behind:
            return self.copy.state
        return await self.transact(_itself, tensors=False)

    async def read(self, look: Callable[[State], Awaitable[T]]) -> T:
        """Look at the session as the store now has it, tensors included, just once."""
        self._is_behind = True
        return await self.transact(look, trust=True)

    async def check_birth(self, birth: str) -> None:
        require_birth(await self.current(), birth)

    async def commit(
        self,
        event: Event,
        payloads: Sequence[Payload] = (),
        cargo: Cargo = _NO_CARGO,
        *,
        restored: State | None = None,
        wake: bool = False,
    ) -> None:
        """The ledger has changed on return. The tensors follow, once the reply is on its way."""
        await self.settled()
        copy = self.copy
        assert copy
        began, inline, chunks = time.perf_counter(), b"", []
        for payload in payloads:
            inline += payload.inline
            chunks += payload.chunks
            if not restored:
                event.sections += payload.sections
        header, commit = events.encode(event), self._writer.next_commit()
        record = Record(copy.number + 1, commit, copy.commit, header, inline, tuple(chunks))
        listing = views.listing(restored or copy.state, event)
        successor = await copy.state_after(event) if isinstance(event, events.Changed) else restored
        if need := copy.need_after(event, cargo, successor):
            self._admit_rows(successor or copy.state, cargo)
        try:
            await self._appender.append(copy, Write(record, payloads, listing, wake), need)
        except ChunkMissing:
            raise Unavailable("The store dropped this request's data. Send it again.") from None
        except Unavailable as error:
            if not isinstance(error, StoreFull):
                self._writer = Writer()  # That commit may be in one history and not in the next.
            raise
        for payload in payloads:
            payload.close()
        self._heard_at, self.committing_seconds = time.monotonic(), time.perf_counter() - began
        work = copy.advance(record, event, cargo, successor)
        self._applying = asyncio.create_task(self._apply(copy, work, event, cargo))
        if wake:
            self._wake_waiters()

    async def settled(self) -> None:
        """Wait until the tensors have caught up with the ledger."""
        if self._applying:
            await asyncio.shield(self._applying)

    async def wait(self, seconds: float) -> None:
        """Until there is news or the time is up. It holds no thread and no connection."""
        if self.host.draining:
            raise Unavailable("This replica is shutting down. Send the request again.")
        if not self._is_behind:
            self._waiters.add(news := asyncio.Event())
            timer = asyncio.get_running_loop().call_later(min(seconds, _REREAD_SECONDS), news.set)
            try:
                await news.wait()
            finally:
                timer.cancel()
                self._waiters.discard(news)
        self._is_behind |= time.monotonic() - self._heard_at >= _REREAD_SECONDS

    def hear_news(self) -> None:
        self._is_behind = True
        self._wake_waiters()

    def drop_copy(self) -> None:
        """Its tensors go now, even if a slow request still holds its state."""
        if self.copy:
            self.copy.state.loaded = None
            self.copy.state.previews.clear()
        self.copy = None

    def start_snapshot(self) -> None:
        if self.copy:
            self._appender.start_snapshot(self.copy)

    async def shorten_journal(self) -> None:
        """Take a snapshot for the sake of other sessions, unless a request is using this one.

        That request might itself be waiting for room, so this must never wait for it.
        """

        async def attempt(_: State) -> None:
            assert self.copy
            await self._appender.snapshot_now(self.copy)

        if not self._transactions:
            was_loaded = bool(self.copy and self.copy.state.loaded)
            await self.read(attempt)
            if not was_loaded:
                self.host.cache.retire(self)

    async def renew_promise(self) -> Promise:
        """Work out from the store what the session needs. This takes no lock and no tensors."""
        host = self.host
        reservation = host.in_flight.count(0)

        def admit(_: int, besides: int) -> None:
            reservation.nbytes = besides

        with reservation:
            promise = await promise_in_store(host.journal, self.key, admit)
        await host.journal.accounts.promise(self.key, promise)
        return promise

    async def has_spare_room(self, nbytes: int) -> bool:
        return await self.host.room.take(self.key, in_store(nbytes))

    def send_soon(self, payload: Payload) -> None:
        if payload not in self._sending:
            self._sending[payload] = asyncio.create_task(self._send_early(payload))

    async def _send_early(self, payload: Payload) -> None:
        """Send the parts that were held back, as far as the session's promise allows."""

        async def attempt(_: State) -> bool:
            assert self.copy
            sent = self._sent_early = self._sent_early or WeakSet()
            held = payload.held_bytes
            waiting = held + sum(each.staged_bytes for each in {*sent, payload} if each.is_open)
            if not held or waiting > self.copy.need.journal:
                return False
            await self._appender.make_room(self.copy, waiting, held)
            sent.add(payload)
            await payload.send_held()
            return True

        try:
            with suppress(GradwireError, ChunkMissing):  # The commit tries again, and says why.
                while payload.held_bytes and await self.transact(attempt, trust=True):
                    pass
        finally:
            del self._sending[payload]

    async def _apply(self, copy: HotCopy, work: Work | None, event: Event, cargo: Cargo) -> None:
        try:
            await self._appender.snapshot_written()
            if work:
                await copy.run(work, event, cargo)
        except BaseException:
            self.drop_copy()
            raise
        finally:
            self._applying = None
        if copy.snapshot_due:
            self.start_snapshot()
        if not copy.number % _RECOUNT_EVENTS or isinstance(event, events.Changed | events.Restored):
            self._recount()

    def _admit_rows(self, state: State, cargo: Cargo) -> None:
        if nbytes := sparse_bytes(state.loaded, cargo.vector):
            self.host.admit(self, state.setup.nbytes + nbytes)

    def _recount(self) -> None:
        if copy := self.copy:
            self.host.cache.count(self, copy.tensor_bytes + copy.other_bytes)

    def _wake_waiters(self) -> None:
        for news in self._waiters:
            news.set()

    async def _catch_up(self, tensors: bool) -> bool:
        """Bring the copy to the store's head, and say whether that changed it."""
        await self.settled()
        await self._appender.snapshot_written()
        head, step = self.head, self.copy and self.copy.state.ledger.step
        self._is_behind, self._heard_at, missing = False, time.monotonic(), None
        for _ in range(_MOST_ATTEMPTS):
            try:
                await self._follow_or_load(tensors)
                break
            except ChunkMissing as error:  # Usually a new snapshot has just replaced it.
                if missing == (missing := str(error)):
                    raise LostData(
                        "The store has lost or damaged a part of this session's state. "
                        "Delete the session, and restore it from a checkpoint."
                    ) from None
            except Unavailable:
                self._is_behind = True
                raise
            except BaseException as error:
                self.drop_copy()
                self.host.cache.retire(self)
                self._witness = None if isinstance(error, NotFound) else self._witness
                raise
        else:
            raise Unavailable("The session changes faster than it can be read. Try again.")
        assert self.copy
        if step != self.copy.state.ledger.step:
            self._wake_waiters()
        if self._witness:
            await self._report_any_loss(self._witness, self.copy.state)
        return head != self.head

    async def _follow_or_load(self, tensors: bool) -> None:
        if self.copy:
            other = await self.copy.follow()
            if other is None and (self.copy.state.loaded or not tensors):
                self._recount()
                return
            lost = other is not None and other.snapshot_number <= self.copy.number
            self._witness = self._witness or _witness(self.copy.state, lost)
            self.drop_copy()
        self._writer = Writer()  # The store may have lost what the last one wrote.
        admit = partial(_admit, ref(self))
        self.copy = copy = await HotCopy.load(self.host.journal, self.key, admit, tensors)
        self._recount()
        # A session that is loaded often must not replay the same events each time.
        if copy.is_slow_to_load and not copy.state.ledger.round:
            self.start_snapshot()

    async def _report_any_loss(self, witness: _Witness, state: State) -> None:
        """Mark the loss in the journal, so that every caller from before hears of it."""
        ledger = state.ledger
        lost = witness.lost or ledger.contradicts(witness.step, witness.stamp)
        if not (lost and ledger.birth == witness.birth and ledger.lost_at <= witness.step):
            self._witness = None
            return
        logger.error("The store lost commits of a session.", extra={"session": self.key.id})
        self._is_behind = True  # Until the mark is in.
        with suppress(Outdated):
            step = max(ledger.step, witness.step) + 1
            await self.commit(events.Rewound(step=step, time=time.time()), wake=True)
            self._witness = None
        raise lost_data()


def lost_data() -> LostData:
    return LostData(
        "The store has lost steps that it had acknowledged, as a failover or an old dump can, or "
        "this session was deleted and made again. To go on from what the store has, load the "
        "session's params and step; or restore a checkpoint."
    )


def require_birth(state: State, birth: str) -> None:
    """A request that was read for one session must not reach a later one of the same id."""
    if state.ledger.birth != birth:
        raise Unavailable("The session was made anew during this request. Send it again.")


def _admit(weak: "ref[Session]", tensors: int, besides: int) -> None:
    """A copy refers to its session weakly, so that neither waits for the garbage collector."""
    if session := weak():
        session.host.cache.admit(session, tensors, besides)


def _witness(state: State, lost: bool) -> _Witness:
    return _Witness(state.ledger.birth, state.ledger.step, state.ledger.stamp, lost)


async def _itself(state: State) -> State:
    return state
