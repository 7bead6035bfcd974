"""All the sessions that a process serves: storing, finding and deleting them, and their memory."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from weakref import WeakValueDictionary

import msgspec

from gradwire.protocol import buffers
from gradwire.protocol.errors import (
    GradwireError,
    NotFound,
    Overloaded,
    StoreFull,
    Unavailable,
    quoted,
)
from gradwire_service.sessions import views
from gradwire_service.sessions.intake import Intake
from gradwire_service.sessions.limits import InFlight, Limits
from gradwire_service.sessions.session import Session
from gradwire_service.sessions.state import State
from gradwire_service.sessions.views import Document
from gradwire_service.store import ChunkMissing, Journal, SessionKey

logger = logging.getLogger("gradwire")

_MOST_HOT = 1024
_LEDGER_BYTES = 128 << 10
_IDLE_SECONDS = 600
_QUIET_SECONDS = 10
_SNAPSHOTS_OF_ROOM = 2.5  # The old one, the new one, and some steps between them.


class Registry:
    def __init__(self, journal: Journal, limits: Limits) -> None:
        self.journal, self.limits, self.in_flight = journal, limits, InFlight(limits)
        self.draining = False
        self.hot: dict[Session, int] = {}
        """The sessions that are kept in memory, and the bytes of their tensors."""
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
        self.hot.pop(self.session(key), None)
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

    def admit(self, session: Session, nbytes: int) -> None:
        """Keep a session hot, making room by dropping those that have gone longest unused."""
        self.limits.check("max_cache_bytes", nbytes, "The memory that this session needs")
        self.hot.pop(session, None)
        held = sum(self.hot.values()) + _LEDGER_BYTES * len(self.hot)
        excess = held + nbytes - self.limits.max_cache_bytes
        if excess > 0 or len(self.hot) >= _MOST_HOT:
            for other in sorted(self.hot, key=lambda other: other.used_at):
                if excess <= 0 and len(self.hot) < _MOST_HOT:
                    break
                if not other.is_busy:
                    excess -= self._evict(other) + _LEDGER_BYTES
        if excess > 0 and nbytes:
            session.drop_copy()
            raise Overloaded(
                "The sessions in use fill max_cache_bytes. Send this request again shortly.",
                limit="max_cache_bytes",
            )
        self.hot[session] = nbytes

    async def tidy(self) -> None:
        now = time.monotonic()
        await self.intake.drop_stalled(now - 2 * self.limits.max_stall_seconds)
        for session in [session for session in self.hot if not session.is_busy]:
            if not session.copy or now - session.used_at > _IDLE_SECONDS:
                session.start_snapshot()  # So that an idle session takes little of the store.
                self._evict(session)
        if all(now - session.used_at > _QUIET_SECONDS for session in self.hot):
            buffers.release()
        try:
            await self.journal.sweep()
        except GradwireError as error:
            logger.debug("Expired sessions were not swept: %s", error)

    def _evict(self, session: Session) -> int:
        session.drop_copy()
        return self.hot.pop(session)

    async def found(
        self, key: SessionKey, state: State, sections: Mapping[str, memoryview]
    ) -> State | None:
        """Start a journal with this state; or if the key has one, return its state instead."""
        session = self.session(key)
        with suppress(NotFound):
            return await session.current()
        await self._check_count()
        room, needed = await self.journal.room(key), int(_SNAPSHOTS_OF_ROOM * state.setup.nbytes)
        if room is not None and room < needed:
            raise StoreFull(
                f"This session needs {needed:,} bytes of the store, which has {max(room, 0):,} "
                "left. Delete some sessions, or give the store more room."
            )
        birth = state.ledger.birth
        async with session.payload() as payload:
            with suppress(ChunkMissing, NotFound):
                snapshot = await payload.snapshot(0, birth, state.image(), sections)
                async with self._founding:  # Or a burst of creations would all see the same count.
                    await self._check_count()
                    listing = views.listing(state)
                    payload.committed = await self.journal.create(key, snapshot, listing)
                return None if payload.committed else await session.current()
        raise Unavailable("The session was deleted while it was being made. Try again.")

    async def _check_count(self) -> None:
        self.limits.check("max_sessions", await self.journal.count() + 1, "The number of sessions")
