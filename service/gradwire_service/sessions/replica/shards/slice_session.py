"""One slice in this process. It is a session whose events are decided elsewhere."""

import asyncio
import time
from typing import TYPE_CHECKING, cast

from gradwire.protocol.errors import LostData, NotFound, Overloaded
from gradwire_service.sessions.machine.apply import Transition
from gradwire_service.sessions.machine.shards.answering import Respondent
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.base import Event
from gradwire_service.sessions.replica.hot_copy import Admit, HotCopy, no_session
from gradwire_service.sessions.replica.outdated import Outdated
from gradwire_service.sessions.replica.room.footprints import Lists, in_store
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.shards.kept_params import KeptParams
from gradwire_service.sessions.replica.shards.slice_copy import SliceCopy
from gradwire_service.store import Listing, Record, SessionKey, SliceName

if TYPE_CHECKING:
    from gradwire_service.sessions.replica.replica import Replica

_TURN_SECONDS, _POLL_SECONDS = 30, 0.005


class SliceSession(HotSession):
    """Its `state` is at one of the session's commits. An `append` only proposes the next."""

    copy: SliceCopy | None

    def __init__(self, replica: "Replica", key: SessionKey) -> None:
        super().__init__(replica, key)
        self.name = SliceName.of(key)
        self.respondent = Respondent()
        self.kept_params = KeptParams(replica.in_flight, self.quota.name)
        self._wanted: str | None = None
        self._must_read = False

    @property
    def is_busy(self) -> bool:
        """Waiters do not count, since what they wait for may need this memory for another slice."""
        return bool(self.users or self.appender.snapshotting)

    async def catch_up(self, tensors: bool) -> bool:
        """If the slices do not all fit in memory, they take turns.

        A slice that is refused leaves the cache. So it waits only for others that are not waiting.
        """
        deadline = time.monotonic() + _TURN_SECONDS
        while True:
            try:
                return await super().catch_up(tensors)
            except Overloaded:
                if not self._slices_in_use() or time.monotonic() > deadline:
                    raise
            for other in (busy := self._slices_in_use()):
                other.appender.hurry_snapshot()
            while busy <= self._slices_in_use() and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)

    async def at(self, commit: str, tensors: bool, read: bool = False) -> State:
        """Under the lock: the slice at a commit of the session. Raises `Outdated` if it is past."""
        self.replica.cache.touch(self)
        if read or self.head != commit or (tensors and not self.state.loaded):
            self._wanted, self._must_read = commit, read
            try:
                await self.catch_up(tensors)
            finally:
                self._wanted = None
        if self.head != commit:
            raise Outdated
        return self.state

    async def needs_snapshot(self, coming_bytes: int) -> bool:
        """Whether a proposal that needs no tensors should load them all the same."""
        assert self.copy
        if not self.copy.backlog_bytes or self.state.loaded:
            return False
        is_promised = in_store(self.copy.backlog_bytes + coming_bytes) <= self.copy.need.journal
        has_room = is_promised or await self.replica.room.take(self.key, coming_bytes)
        has_room = has_room and await self.quota.allows_journal(self.copy, coming_bytes)
        return self.copy.is_long_overdue or not has_room

    async def start_over(self, follows: str, state: State) -> None:
        """Replace a journal that cannot reach `follows`, with one that starts at the next commit.

        If the session then does not make that commit, the slice is no more lost than it was.
        """
        async with self:
            if await self._session_head() != follows:
                raise Outdated
            await self.appender.snapshot_written()
            await self.replica.remove(self.key)
            self.drop_copy()
            arrays = state.tensors.stored_arrays()
            if not await self.replica.start_journal(self, state, arrays, (), state.commit):
                raise Outdated

    def listing(self, state: State) -> Listing:
        return Listing(b"{}", None)  # It goes when its session does.

    async def load_copy(self, admit: Admit, tensors: bool) -> SliceCopy:
        head = await self._session_head()
        await (copy := await self._load_snapshot(admit, tensors)).reach(head)
        return copy

    def drop_copy(self) -> None:
        super().drop_copy()
        self.respondent.release_arrays()

    def _move_on(
        self,
        copy: HotCopy,
        record: Record,
        event: Event,
        transition: Transition,
        lists: Lists,
        is_slow: bool,
    ) -> None:
        cast(SliceCopy, copy).add_own(record, event, transition, lists)

    async def _follow_or_load(self, tensors: bool) -> None:
        before, wanted = self.head, self._wanted or await self._session_head()
        if self.copy and tensors and not self.state.loaded:
            self.drop_copy()
        must_read, is_fresh = self._must_read, False
        self._must_read = True  # If this fails, read before trying again.
        while must_read or not (self.copy and await self.copy.reach(wanted)):
            if self.copy is None or not await self._could_follow(self.copy):
                self.drop_copy()
                self.copy, is_fresh = await self._load_snapshot(self.admit, tensors), True
            if await self.copy.reach(wanted):
                break
            must_read = True
            if (head := await self._session_head()) != wanted:
                wanted = head
            elif is_fresh:
                raise _lost()
            else:  # The session's journal has gone back, as after a failover.
                self.drop_copy()
        self._must_read = False
        self._tidy_up(has_moved=self.head != before, is_fresh=is_fresh)

    def _slices_in_use(self) -> set[HotSession]:
        others = (each for each in self.replica.cache.hot if each is not self)
        return {each for each in others if isinstance(each, SliceSession) and each.is_busy}

    async def _could_follow(self, copy: SliceCopy) -> bool:
        try:
            return await copy.follow() is None
        except NotFound:  # Loading it anew will tell whether its session has gone too.
            return False

    def _tidy_up(self, has_moved: bool, is_fresh: bool) -> None:
        copy = self.copy
        assert copy
        if has_moved and not is_fresh:
            self.respondent.forget()
        if not copy.state.ledger.round:  # Until then, their forecast is of use.
            self.replica.uploads.drop_committed(self.key)
            copy.is_snapshot_due |= is_fresh and copy.is_slow_to_load
        if copy.is_snapshot_due and not copy.is_piling_up:
            copy.is_snapshot_due = False
            self.start_snapshot()
        self._recount()

    async def _load_snapshot(self, admit: Admit, tensors: bool) -> SliceCopy:
        try:
            return await SliceCopy.load(self.replica.journal, self.key, admit, tensors)
        except NotFound:
            await self._session_head()
            raise _lost() from None

    async def _session_head(self) -> str:
        if head := await self.replica.journal.head(self.name.session):
            return head
        raise no_session(self.name.session)


def _lost() -> LostData:
    return LostData(
        "The store has lost a slice of this session, or steps of one that it had acknowledged. "
        "Restore a checkpoint over the session."
    )
