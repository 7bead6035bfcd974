"""One session in this process: its hot copy, and who is using it or waiting for it."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakSet, ref

import msgspec

from gradwire.protocol.errors import LostData, NotFound, PartsMissing, StoreFull, Unavailable
from gradwire_service.sessions.machine import views
from gradwire_service.sessions.machine.apply import Transition, image_in
from gradwire_service.sessions.machine.commands import MarkLoss, Now
from gradwire_service.sessions.machine.state import LARGE, State
from gradwire_service.sessions.records import formats
from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.replica.appending import Appender, Write
from gradwire_service.sessions.replica.archive import Archive
from gradwire_service.sessions.replica.arriving import Arriving
from gradwire_service.sessions.replica.hot_copy import Admit, HotCopy, change_tensors
from gradwire_service.sessions.replica.names import Writer
from gradwire_service.sessions.replica.payloads import Payload
from gradwire_service.sessions.replica.quotas.session_quota import SessionQuota
from gradwire_service.sessions.replica.room.footprints import Lists, extra_bytes
from gradwire_service.store import ChunkMissing, Listing, Record, SessionKey

if TYPE_CHECKING:
    from gradwire_service.sessions.replica.replica import Replica

MOST_ATTEMPTS = 100
_REREAD_SECONDS = 1.0  # Wake-ups from other replicas can be dropped.
_RECOUNT_EVENTS = 32


class HotSession:
    """`async with` takes its lock. Only a `Transaction` does that, and only then may it append."""

    def __init__(self, replica: "Replica", key: SessionKey) -> None:
        self.replica, self.key = replica, key
        self.copy: HotCopy | None = None
        self.quota = SessionQuota(replica.quota_keeper, key)
        self.appender = Appender(replica.journal, replica.room, replica.promises, self.quota, key)
        self.writer = Writer()
        self.used_at = time.monotonic()
        self.users = 0
        """The transactions that hold the lock or wait for it."""
        self.is_behind = False
        self.has_dead_proposals = False
        """Whether a commit here has failed after some slices may have stored their arrays."""
        self.last_known: MarkLoss | None = None
        """Where a dropped copy stood, until that has been compared with the store."""
        self.sending: dict[Payload, asyncio.Task[None]] = {}
        self.sent_early: WeakSet[Payload] = WeakSet()
        self.arriving = Arriving()
        self._lock = asyncio.Lock()
        self._changing: asyncio.Task[None] | None = None
        self._small_change: tuple[HotCopy, Transition] | None = None
        self._heard_at = 0.0
        self._waiters: set[asyncio.Event] = set()
        self._part_waiters: set[asyncio.Event] = set()
        """Those of them that also wait for a stretch of every worker's upload."""

    async def __aenter__(self) -> None:
        self.users += 1
        try:
            await self._lock.acquire()
        except BaseException:
            self.users -= 1
            raise

    async def __aexit__(self, *_: object) -> None:
        self.users -= 1
        self._lock.release()

    @property
    def is_busy(self) -> bool:
        return self.is_working or bool(self._waiters)

    @property
    def is_working(self) -> bool:
        """Whether anything is using its copy now. Those that only wait can load it again."""
        return bool(
            self.users or self._changing or self._small_change or self.appender.snapshotting
        )

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        """The work that goes on after a reply."""
        tasks = self._changing, self.appender.snapshotting, *self.sending.values()
        return [task for task in tasks if task]

    @property
    def state(self) -> State:
        assert self.copy
        return self.copy.state

    @property
    def head(self) -> str | None:
        return self.copy.state.commit if self.copy else None

    def now(self) -> Now:
        wall, copy = time.time(), self.copy
        steady = copy.state.ledger.updated_at + time.monotonic() - copy.changed_at if copy else wall
        return Now(wall, max(wall, steady))

    def archive(self) -> Archive:
        """The history up to `state`."""
        assert self.copy
        return self.copy.archive.frozen(self.copy.number)

    def payload(self) -> Payload:
        return Payload(self.replica.journal, self.key, self.replica.room)

    def listing(self, state: State) -> Listing:
        return Listing(msgspec.json.encode(views.summary(state)), state.setup.settings.ttl_seconds)

    @property
    def admit(self) -> Admit:
        return partial(_admit, ref(self))

    async def load_copy(self, admit: Admit, tensors: bool) -> HotCopy:
        """One at the store's head."""
        return await HotCopy.load(self.replica.journal, self.key, admit, tensors)

    async def prepare(self, tensors: bool) -> bool:
        """Have a copy ready for use. Returns whether it has just been checked against the store."""
        if tensors or not (self.copy and self.copy.state.loaded):
            self.replica.cache.touch(self)
        await self.settled()
        if must_read := self.is_behind or not self.copy or (tensors and not self.state.loaded):
            await self.catch_up(tensors)
        return must_read

    async def append(
        self, event: Event, transition: Transition, payloads: Sequence[Payload], wake: bool
    ) -> None:
        """Commit the event, and move the copy on to its state. Raises `Outdated` if it is late."""
        copy, after = self.copy, transition.state
        assert copy
        event.list_sections([section for payload in payloads for section in payload.sections])
        inline = b"".join([payload.inline for payload in payloads])
        chunks = tuple([chunk for payload in payloads for chunk in payload.chunks])
        header, (number, parent) = formats.write(event), copy.tip
        record = Record(number + 1, event.commit, parent, header, inline, chunks)
        lists, need = copy.needs_after(event, transition)
        extra = need and extra_bytes(after, event.vector)
        if extra or after.setup is not copy.state.setup:
            self.replica.cache.admit(self, after.setup.nbytes + (extra or 0), copy.other_bytes)
        is_restore = bool(image_in(event))
        write = Write(record, payloads, self.listing(after), wake, after, is_restore)
        try:
            await self.appender.append(copy, write, need)
        except ChunkMissing:
            if any(payload.is_sent_in_parts for payload in payloads):
                raise PartsMissing(
                    "The store dropped a part. Send the step again, with a new upload id."
                ) from None
            raise Unavailable("The store dropped this request's data. Send it again.") from None
        except Unavailable as error:
            if not isinstance(error, StoreFull):
                self.writer = Writer()  # That commit may be in one history and not in the next.
            raise
        for payload in payloads:
            payload.close()
        self._heard_at = time.monotonic()
        self._move_on(copy, record, event, transition, lists, is_slow=bool(need))
        if wake:
            self.wake_waiters()

    async def settled(self) -> None:
        """Wait until the tensors have caught up with the ledger."""
        self._make_small_change()
        if self._changing:
            await asyncio.shield(self._changing)

    async def catch_up(self, tensors: bool) -> bool:
        """Bring the copy to the store's head, and say whether that changed it."""
        await self.settled()
        await self.appender.snapshot_written()
        head, step = self.head, self.copy and self.state.ledger.step
        self.is_behind, self._heard_at, last_missing = False, time.monotonic(), None
        for _ in range(MOST_ATTEMPTS):
            try:
                await self._follow_or_load(tensors)
                break
            except ChunkMissing as error:  # Usually a new snapshot has just replaced it.
                if str(error) == last_missing:
                    raise LostData(
                        "The store has lost or damaged a part of this session's state. "
                        "Delete the session, and restore it from a checkpoint."
                    ) from None
                last_missing = str(error)
            except Unavailable:
                self.is_behind = True
                raise
            except BaseException as error:
                self.drop_copy()
                self.replica.cache.retire(self)
                self.last_known = None if isinstance(error, NotFound) else self.last_known
                raise
        else:
            raise Unavailable("The session changes faster than it can be read. Try again.")
        if step != self.state.ledger.step:
            self.wake_waiters()
        return head != self.head or self.last_known is not None

    async def wait(self, seconds: float, for_parts: bool = False) -> None:
        """Until there is news or the time is up. It holds no thread and no connection."""
        if self.replica.draining:
            raise Unavailable("This replica is shutting down. Send the request again.")
        if not self.is_behind:
            self._waiters.add(news := asyncio.Event())
            if for_parts:
                self._part_waiters.add(news)
            timer = asyncio.get_running_loop().call_later(min(seconds, _REREAD_SECONDS), news.set)
            try:
                await news.wait()
            finally:
                timer.cancel()
                self._waiters.discard(news)
                self._part_waiters.discard(news)
        self.is_behind |= time.monotonic() - self._heard_at >= _REREAD_SECONDS

    def hear_news(self) -> None:
        self.is_behind = True
        self.wake_waiters()

    def wake_waiters(self) -> None:
        for news in self._waiters:
            news.set()

    def hear_of_part(self, start: int, stop: int) -> None:
        """An upload has this stretch. If all now do, wake those that wait for its deltas."""
        if not (self._part_waiters and self.copy):
            return
        if self.arriving.has_all(self.state, start, stop, self.now().steady):
            for news in self._part_waiters:
                news.set()

    def drop_copy(self) -> None:
        if self.copy:
            self.copy.unload()
        self.copy = None

    def start_snapshot(self) -> None:
        if self.copy:
            self.appender.start_snapshot(self.copy)

    def _move_on(
        self,
        copy: HotCopy,
        record: Record,
        event: Event,
        transition: Transition,
        lists: Lists,
        is_slow: bool,
    ) -> None:
        copy.advance(record, event, transition, lists)
        if is_slow or transition.effort >= LARGE or self.appender.snapshotting:
            self._changing = asyncio.create_task(self._change(copy, transition))
        else:  # It is too small to be worth a task, but the reply should still go first.
            self._small_change = copy, transition
            asyncio.get_running_loop().call_soon(self._make_small_change)

    async def _change(self, copy: HotCopy, transition: Transition) -> None:
        try:
            await self.appender.snapshot_written()
            await change_tensors(transition)
        except BaseException:
            self.drop_copy()
            raise
        finally:
            self._changing = None
        self._after_change(copy, must_recount=True)

    def _make_small_change(self) -> None:
        if self._small_change:
            (copy, transition), self._small_change = self._small_change, None
            try:
                if transition.work:
                    transition.work()
            except BaseException:
                self.drop_copy()
                raise
            self._after_change(copy, must_recount=not copy.number % _RECOUNT_EVENTS)

    def _after_change(self, copy: HotCopy, must_recount: bool) -> None:
        if copy.has_just_filled_up():
            self.start_snapshot()
        if must_recount:
            self._recount()

    def _recount(self) -> None:
        if copy := self.copy:
            self.replica.cache.count(self, copy.tensor_bytes + copy.other_bytes)

    async def _follow_or_load(self, tensors: bool) -> None:
        if copy := self.copy:
            other = await copy.follow()
            if other is None and (copy.state.loaded or not tensors):
                self._recount()
                return
            is_lost = other is not None and other.snapshot_number <= copy.number
            known = MarkLoss(copy.state.ledger, is_lost, limits=self.replica.limits)
            self.last_known = self.last_known or known
            self.drop_copy()
        self.writer = Writer()  # The store may have lost what the last one wrote.
        self.copy = copy = await self.load_copy(self.admit, tensors)
        self._recount()
        # A session that is loaded often must not replay the same events each time.
        if copy.is_slow_to_load and not copy.state.ledger.round:
            self.start_snapshot()


def _admit(weak: "ref[HotSession]", tensors: int, besides: int) -> None:
    """A copy refers to its session weakly, so that neither waits for the garbage collector."""
    if session := weak():
        session.replica.cache.admit(session, tensors, besides)
