"""All the sessions that a process serves: storing, finding and deleting them."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakValueDictionary

import msgspec

from gradwire.protocol.errors import GradwireError, NotFound, StoreFull, Unavailable, quoted
from gradwire_service.sessions import views
from gradwire_service.sessions.cache import Cache
from gradwire_service.sessions.events import Image
from gradwire_service.sessions.footprints import Lists, Need, size_of, sparse_bytes
from gradwire_service.sessions.intake import Intake
from gradwire_service.sessions.limits import InFlight, Limits
from gradwire_service.sessions.payloads import Payload
from gradwire_service.sessions.promises import Promises
from gradwire_service.sessions.room import Room
from gradwire_service.sessions.session import Session
from gradwire_service.sessions.state import State
from gradwire_service.sessions.views import Document
from gradwire_service.store import ChunkMissing, Journal, SessionKey

logger = logging.getLogger("gradwire")

_FINISH_SECONDS = 2


class Registry:
    def __init__(self, journal: Journal, limits: Limits) -> None:
        self.journal, self.limits, self.in_flight = journal, limits, InFlight(limits)
        self.draining = False
        self.cache = Cache(limits)
        self.hot = self.cache.hot
        self.room = Room(journal.accounts)
        self.promises = Promises(self.room, self.session)
        self.intake = Intake()
        self._sessions: WeakValueDictionary[SessionKey, Session] = WeakValueDictionary()
        self._founding = asyncio.Lock()

    def session(self, key: SessionKey) -> Session:
        if (session := self._sessions.get(key)) is None:
            session = self._sessions[key] = Session(self, key)
        return session

    async def delete(self, key: SessionKey) -> None:
        await self.intake.drop_session(key)
        deleted = await self.journal.delete(key)
        self.hear(key)
        self.cache.retire(self.session(key))
        if not deleted:
            raise NotFound(f"There is no session {quoted(key.id)}.")

    async def page(self, owner: str, after: str, limit: int) -> Document:
        found = await self.journal.summaries(owner, after, limit + 1)
        sessions = [{"id": id, **msgspec.json.decode(summary)} for id, summary in found[:limit]]
        return {"sessions": sessions, "next": found[limit - 1][0] if len(found) > limit else None}

    def hear(self, key: SessionKey | None) -> None:
        """The session has news in the store; or given None, any of them may have."""
        for session in self._sessions.values() if key is None else [self._sessions.get(key)]:
            if session:
                session.hear_news()

    def drain(self) -> None:
        """Send waiting workers away, to resend elsewhere. Their gradients stay in the store."""
        self.draining = True
        self.hear(None)

    async def close(self) -> None:
        """Let snapshots finish, or withdraw them. Their claims would hold up other replicas."""
        stopped = self.promises.stop()
        for is_late in (False, True):
            with suppress(TimeoutError):
                async with asyncio.timeout(_FINISH_SECONDS):
                    while tasks := [task for s in self._sessions.values() for task in s.tasks]:
                        for task in tasks if is_late else ():
                            task.cancel()
                        await asyncio.wait(tasks)
                    await asyncio.gather(*stopped, return_exceptions=True)
        await self.journal.close()

    def admit(self, session: Session, nbytes: int) -> None:
        """Make room for a loaded session's tensors to take this much."""
        self.cache.admit(session, nbytes, session.copy.other_bytes if session.copy else 0)

    async def tidy(self) -> None:
        await self.intake.drop_stalled(time.monotonic() - 2 * self.limits.max_stall_seconds)
        self.cache.tidy()
        self.promises.tidy()
        try:
            await self.journal.sweep()
        except GradwireError as error:
            logger.debug("Expired sessions were not swept: %s", error)

    async def existing(self, key: SessionKey) -> State | None:
        """The session without its tensors, if there is one."""
        with suppress(NotFound):
            return await self.session(key).current()
        return None

    async def found(
        self, key: SessionKey, state: State, sections: Mapping[str, memoryview]
    ) -> State | None:
        """Start a journal with this state; or if the key has one, return its state instead."""
        if other := await self.existing(key):  # Making `state` may have taken seconds.
            return other
        await self._check_count()
        image = state.image()
        need = Need.of(state.setup, Lists.of(state), sparse_bytes(state.loaded))
        try:
            async with self.promises.growing(key, sum(need), need.snapshot):
                if await self._create(key, state, image, sections, need):
                    return None
        except StoreFull:
            if other := await self.existing(key):  # Another worker may have taken the last room.
                return other
            raise
        if other := await self.existing(key):
            return other
        raise Unavailable("The session was deleted while it was being made. Try again.")

    async def _create(
        self,
        key: SessionKey,
        state: State,
        image: Image,
        sections: Mapping[str, memoryview],
        need: Need,
    ) -> bool:
        async with Payload(self.journal, key) as payload:
            snapshot = await payload.snapshot(0, state.ledger.birth, image, sections)
            async with self._founding:  # Or a burst of creations would all see the same count.
                await self._check_count()
                with suppress(ChunkMissing):
                    if await self.journal.create(key, snapshot, views.listing(state)):
                        payload.close()
            if payload.is_open:
                return False
        await self.room.promise(key, need.promise(size_of(snapshot), snapshot.commit))
        return True

    async def _check_count(self) -> None:
        self.limits.check("max_sessions", await self.journal.count() + 1, "The number of sessions")
