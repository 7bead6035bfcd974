"""The sessions that a process keeps in memory, within `max_cache_bytes`."""

import time
from collections import Counter, OrderedDict

from gradwire.protocol import buffers
from gradwire.protocol.errors import Overloaded
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.replica.session import HotSession

_MOST_HOT = 4096
"""The garbage collector walks every hot session, and nothing is served while it does."""
_IDLE_SECONDS = 600
_QUIET_SECONDS = 10
_ALWAYS_WATCHED_BYTES = 1 << 20
"""A session that is only shown, and takes less than this, is never refused."""


class Cache:
    """A session counts for as long as it holds memory, so one that is busy is never dropped."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.hot: OrderedDict[HotSession, int] = OrderedDict()
        """The bytes of each session, starting with the one that has gone longest unused."""
        self._nbytes = 0
        self._retiring: list[tuple[HotSession, float]] = []

    def touch(self, session: HotSession) -> None:
        session.used_at = time.monotonic()
        if session in self.hot:
            self.hot.move_to_end(session)

    def admit(self, session: HotSession, tensors: int, besides: int) -> None:
        """Make room for a session's tensors and the rest of its memory, or raise `Overloaded`."""
        self._limits.check("max_cache_bytes", tensors, "The memory that this session needs")
        # A session whose tensors fit the limit must be served, if need be all alone.
        nbytes = min(tensors + besides, self._limits.max_cache_bytes)
        if not self.count(session, nbytes) and (tensors or nbytes > _ALWAYS_WATCHED_BYTES):
            self.evict(session)
            raise Overloaded(
                "The sessions in use fill max_cache_bytes. Send this request again shortly.",
                limit="max_cache_bytes",
            )

    def count(self, session: HotSession, nbytes: int) -> bool:
        """Set what a session takes, and drop others to make room. False if there is too little."""
        self._nbytes += nbytes - self.hot.get(session, 0)
        self.hot[session] = nbytes
        excess = self._nbytes - self._limits.max_cache_bytes
        unused: list[HotSession] = []
        for other, held in self.hot.items():
            if excess <= 0 and len(self.hot) - len(unused) <= _MOST_HOT:
                break
            if other is not session and not other.is_busy:
                unused.append(other)
                excess -= held
        for other in unused:
            self.evict(other)
        return excess <= 0 or self._take_from_waiting(session.quota.name, excess)

    def evict(self, session: HotSession) -> None:
        session.drop_copy()
        self._nbytes -= self.hot.pop(session, 0)

    def retire(self, session: HotSession) -> None:
        """Drop a session once it is not busy, unless it is used again first."""
        if session.is_busy:
            self._retiring.append((session, session.used_at))
        else:
            self.evict(session)

    def tidy(self) -> None:
        now, retiring, self._retiring = time.monotonic(), dict(self._retiring), []
        for session in self.hot:
            if now - session.used_at <= _IDLE_SECONDS:
                break
            if session not in retiring and not session.is_busy:
                session.start_snapshot()  # So that an idle session takes little of the store.
                retiring[session] = session.used_at
        for session, used_at in retiring.items():
            if session.used_at == used_at or not session.copy:
                self.retire(session)
        if not self.hot or now - next(reversed(self.hot)).used_at > _QUIET_SECONDS:
            buffers.release()

    def _take_from_waiting(self, name: str, nbytes: int) -> bool:
        """Drop sessions whose workers only wait, of names that hold more than this one does.

        A wait can last long, so those would otherwise keep every other name out. Their gradients
        are in the store. It drops none unless that frees enough.
        """
        held: Counter[str] = Counter()
        for session, size in self.hot.items():
            held[session.quota.name] += size
        taken = []
        for session, size in self.hot.items():
            if nbytes > 0 and not session.is_working and held[session.quota.name] > held[name]:
                taken.append(session)
                held[session.quota.name] -= size
                nbytes -= size
        for session in taken if nbytes <= 0 else ():
            self.evict(session)
        return nbytes <= 0
