"""All the sessions that one process serves, and what they share."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

from gradwire.protocol.errors import (
    GradwireError,
    NotFound,
    StoreFull,
    TooLarge,
    Unavailable,
    quoted,
)
from gradwire.protocol.layout import Array
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.quotas import Quotas
from gradwire_service.sessions.machine.reassigned import is_moved
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import PARAMS
from gradwire_service.sessions.replica.cache import Cache
from gradwire_service.sessions.replica.hot_copy import HotCopy
from gradwire_service.sessions.replica.memory import InFlight
from gradwire_service.sessions.replica.open_uploads import OpenUploads
from gradwire_service.sessions.replica.pages import Page, bytes_of
from gradwire_service.sessions.replica.payloads import Payload
from gradwire_service.sessions.replica.quotas.charges import charge_for
from gradwire_service.sessions.replica.quotas.keeper import QuotaKeeper
from gradwire_service.sessions.replica.quotas.temporary_files import TemporaryFiles
from gradwire_service.sessions.replica.room.footprints import (
    Lists,
    Need,
    extra_bytes,
    snapshot_size,
)
from gradwire_service.sessions.replica.room.promises import Promises
from gradwire_service.sessions.replica.room.space import Room
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.shards import anchor
from gradwire_service.sessions.replica.shards.shards import Shards
from gradwire_service.sessions.replica.shards.slice_session import SliceSession
from gradwire_service.sessions.replica.traffic import Tallies
from gradwire_service.sessions.replica.transaction import current, read_once
from gradwire_service.store import (
    SLICES,
    Charge,
    ChunkMissing,
    Journal,
    Promise,
    SessionKey,
    journal_at,
)

logger = logging.getLogger("gradwire")

_FINISH_SECONDS = 2
_PLUGIN_SECONDS = 20
_ANY_RECORD = 1 << 52


class Replica:
    """Many replicas can serve one store. Each holds only caches, so any of them may die."""

    def __init__(self, journal: Journal, limits: Limits) -> None:
        self.journal, self.limits = journal, limits
        self.draining = False
        self.quotas = Quotas()
        self.in_flight = InFlight(limits, lambda: self.quotas)
        self.quota_keeper = QuotaKeeper(self)
        self.cache = Cache(limits)
        self.room = Room(journal.accounts)
        self.promises = Promises(self.room, self)
        self.temporary_files = TemporaryFiles(limits, lambda: self.quotas)
        self.uploads = OpenUploads()
        self.traffic = Tallies(journal)
        self.shards = Shards(self)
        self._sessions: WeakValueDictionary[SessionKey, HotSession] = WeakValueDictionary()
        self._creating = asyncio.Lock()

    @classmethod
    def at(cls, redis_url: str | None, data_dir: Path, limits: Limits) -> Self:
        return cls(journal_at(redis_url, data_dir), limits)

    async def open(self) -> None:
        await self.journal.open(self.hear)

    def session(self, key: SessionKey) -> HotSession:
        if (session := self._sessions.get(key)) is None:
            kind = SliceSession if key.owner == SLICES else HotSession
            session = self._sessions[key] = kind(self, key)
        return session

    async def delete(
        self, key: SessionKey, head: str | None = None, number: int | None = None
    ) -> None:
        """`head` and `number` are a condition, as in `Journal.delete`."""
        was_there = await self.remove(key, head, number)
        with suppress(GradwireError):  # A later sweep will do it.
            await self.shards.remove_orphans(key)
        if not was_there:
            raise NotFound(f"There is no session {quoted(key.id)}.")

    async def remove(
        self, key: SessionKey, head: str | None = None, number: int | None = None
    ) -> bool:
        """One journal, whether a session's or a slice's."""
        deleted = await self.journal.delete(key, head, number)
        self.hear(key)
        if deleted or head is None:
            self.cache.retire(self.session(key))
            await self.uploads.drop_session(key)
        return deleted

    def hear(self, key: SessionKey | None) -> None:
        """The session has news in the store; or given None, any of them may have."""
        for session in list(self._sessions.values()) if key is None else [self._sessions.get(key)]:
            if session:
                session.hear_news()
                self.shards.wake_slices(session)

    def drain(self) -> None:
        """Send waiting workers away, to resend elsewhere. Their gradients stay in the store."""
        self.draining = True
        self.hear(None)

    async def close(self) -> None:
        """Let snapshots finish, or withdraw them. Their claims would hold up other replicas."""
        stopped = self.promises.stop() + self.quota_keeper.stop()
        self.shards.exchange.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_PLUGIN_SECONDS):
                await self._snapshot_plugin_sessions()
        for session in self._sessions.values():
            session.appender.hurry_snapshot()
        for is_late in (False, True):
            with suppress(TimeoutError):
                async with asyncio.timeout(_FINISH_SECONDS):
                    while tasks := [task for s in self._sessions.values() for task in s.tasks]:
                        for task in tasks if is_late else ():
                            task.cancel()
                        await asyncio.wait(tasks)
                    await asyncio.gather(*stopped, return_exceptions=True)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.traffic.store(), _FINISH_SECONDS)
        await self.journal.close()

    async def shorten_journal(self, key: SessionKey) -> None:
        """Take a snapshot for the sake of other sessions, unless a request is using this one.

        That request might itself be waiting for room, so this must never wait for it.
        """

        async def snapshot(_: State) -> None:
            assert session.copy
            await session.appender.snapshot_now(session.copy)

        if not (session := self.session(key)).users:
            was_loaded = bool(session.copy and session.state.loaded)
            await read_once(session, snapshot)
            if not was_loaded:
                self.cache.retire(session)

    async def renew_promise(self, key: SessionKey) -> Promise:
        """Work out from the store what a session needs."""
        copy = await self.read_without_tensors(key)
        promise = copy.promise_for(copy.need_without_tensors())
        await self.journal.accounts.promise(key, promise)
        return promise

    async def read_without_tensors(self, key: SessionKey) -> HotCopy:
        """A private copy of the session, read from the store. This takes no lock."""
        reservation = self.in_flight.count(0)

        def admit(_: int, besides: int) -> None:
            self.in_flight.resize(reservation, besides)

        with reservation:
            return await self.session(key).load_copy(admit, tensors=False)

    async def tidy(self) -> None:
        await self.uploads.drop_stalled(time.monotonic() - 2 * self.limits.max_stall_seconds)
        self.cache.tidy()
        self.promises.tidy()
        self.quota_keeper.tidy()
        await self.traffic.store()
        try:
            await self.journal.sweep()
            await self.shards.sweep()
        except GradwireError as error:
            logger.debug("Expired sessions were not swept: %s", error)

    async def existing(self, key: SessionKey) -> State | None:
        """The session without its tensors, if there is one."""
        with suppress(NotFound):
            return await current(self.session(key))
        return None

    async def create(
        self, key: SessionKey, state: State, arrays: Mapping[str, Array], pages: Sequence[Page]
    ) -> State | None:
        """Start a journal with this state; or if the key has one, return its state instead."""
        session = self.session(key)
        async with self.shards.turn_to_create(session, state):
            if other := await self.existing(key):  # Making `state` may have taken seconds.
                return other
            await self._check_count(state)
            try:
                if await self._create_within_quota(session, state, arrays, pages):
                    return None
            except (StoreFull, TooLarge):
                # Another worker may have taken the last room.
                if other := await self.existing(key):
                    return other
                raise
        if other := await self.existing(key):
            return other
        raise Unavailable("The session was deleted while it was being made. Try again.")

    async def start_journal(
        self,
        session: HotSession,
        state: State,
        arrays: Mapping[str, Array],
        pages: Sequence[Page],
        commit: str | None = None,
    ) -> bool:
        """A session's or a slice's. False if the key has one."""
        key, need = session.key, Need.of(state.setup, Lists.of(state), extra_bytes(state))
        async with self.promises.growing(key, sum(need) + bytes_of(pages), need.snapshot):
            async with Payload(self.journal, key) as payload:
                payload.attach(pages)
                first = 0, commit or state.ledger.epoch, state.image()
                snapshot = await payload.snapshot(*first, arrays, anchor.kept_by(state))
                async with self._creating:  # One at a time, so that a burst cannot pass the limit.
                    if key.owner != SLICES:
                        await self._check_count(state)
                    with suppress(ChunkMissing):
                        if await self.journal.create(key, snapshot, session.listing(state)):
                            payload.close()
                if payload.is_open:
                    return False
            await self.room.promise(key, need.promise(snapshot_size(snapshot), snapshot.commit))
        return True

    async def _create_within_quota(
        self, session: HotSession, state: State, arrays: Mapping[str, Array], pages: Sequence[Page]
    ) -> bool:
        if not (key := session.key).owner:
            return await self._create(session, state, arrays, pages)
        need = Need.of(state.setup, Lists.of(state), extra_bytes(state))
        charge = Charge(charge_for(state.setup, need, bytes_of(pages)), 0, state.ledger.epoch)
        async with self.quota_keeper.holding(key, charge.nbytes, is_new=True):
            if is_made := await self._create(session, state, arrays, pages):
                # An expired session of this id may have left its charge.
                await self.quota_keeper.put(key, charge, _ANY_RECORD)
        return is_made

    async def _create(
        self, session: HotSession, state: State, arrays: Mapping[str, Array], pages: Sequence[Page]
    ) -> bool:
        if not state.setup.is_sharded:
            return await self.start_journal(session, state, arrays, pages)
        async with self.shards.creating(session, state, arrays.get(PARAMS)):
            return await self.start_journal(session, state, {}, pages)

    async def _snapshot_plugin_sessions(self) -> None:
        """With no steps left to replay, a session can go on after its plug-in is edited."""
        for session in list(self._sessions.values()):
            if session.copy and session.state.loaded and session.copy.has_used_plugins:
                with suppress(GradwireError):
                    await self.shorten_journal(session.key)

    async def _check_count(self, state: State) -> None:
        if is_moved(state):  # Its source is about to go.
            return
        self.limits.check("max_sessions", await self.journal.count() + 1, "The number of sessions")
