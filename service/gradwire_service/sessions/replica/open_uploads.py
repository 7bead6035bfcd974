"""Steps in parts, between their requests."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gradwire.protocol.errors import Overloaded
from gradwire_service.sessions.config.fields import RawFields
from gradwire_service.sessions.config.quotas import at_quota
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.wiring import RawForm
from gradwire_service.sessions.replica.memory import reserve_for
from gradwire_service.sessions.replica.payloads import Payload
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.threads import load_kernels
from gradwire_service.sessions.replica.uploads import Upload
from gradwire_service.store import SessionKey, name_of

_USUAL_TEAM = 4
"""A session with no `workers.count` may always have this many uploads open."""


class _OpenUpload:
    """While no request is using it, others may take its memory: the store has its parts too."""

    def __init__(self, tag: str, payload: Payload) -> None:
        self.tag, self.payload = tag, payload
        payload.is_sent_in_parts = True
        self.in_memory: Upload | None = None
        self.used_at = time.monotonic()
        self.users = 0
        self.borrowed = 0
        """The bytes that it takes of what its name's sessions leave of `max_stored_bytes`."""

    @property
    def is_idle(self) -> bool:
        return not (self.users or self.payload.held_bytes)  # Held parts are not in the store yet.

    def give_way(self) -> None:
        if self.in_memory:
            self.in_memory.release()
        self.in_memory = None

    async def abandon(self) -> None:
        self.give_way()
        await self.payload.withdraw()


class OpenUploads:
    """Each caller's latest step in parts."""

    def __init__(self) -> None:
        self._open: dict[tuple[SessionKey, str | None], _OpenUpload] = {}

    def is_complete(self, key: SessionKey, worker: str | None, tag: str) -> bool:
        own = self._open.get((key, worker))
        return bool(own and own.tag == tag and own.in_memory and own.in_memory.is_complete)

    def has(self, key: SessionKey, worker: str | None, tag: str) -> bool:
        return bool((own := self._open.get((key, worker))) and own.tag == tag)

    def finished(self, key: SessionKey, worker: str | None, tag: str) -> Upload | None:
        """A slice's upload, for its commit. Raises `Overloaded` if its memory has been taken."""
        if not self.has(key, worker, tag):
            return None
        if (upload := self._open[key, worker].in_memory) is None:
            raise Overloaded(
                "max_in_flight_bytes had no room to keep all of this replica's slices of the step. "
                "Send it again shortly. If that does not help, raise the limit or the "
                "name's quota, or add replicas.",
                limit="max_in_flight_bytes",
            )
        return upload if upload.gradient else None

    def drop_committed(self, key: SessionKey) -> None:
        """A slice's uploads stay open through their commit, since that may be tried again."""
        for (own_key, worker), own in list(self._open.items()):
            is_proposed = own_key == key and not (own.payload.is_open or own.users)
            # A proposal that lost a race is made again, from the same upload.
            if is_proposed and (own.in_memory is None or own.in_memory.is_latest_of(worker)):
                self._open.pop((key, worker)).give_way()

    def close(self, key: SessionKey, worker: str | None) -> None:
        del self._open[key, worker]

    @asynccontextmanager
    async def use(
        self, session: HotSession, state: State, fields: RawFields, form: RawForm, tag: str
    ) -> AsyncIterator[Upload]:
        """The upload with this tag, which takes the place of the caller's last one."""
        caller = session.key, fields.worker
        await load_kernels(state.setup)
        keeper, name = session.replica.quota_keeper, session.quota.name
        quota = keeper.most_bytes(name)
        charged = 0 if quota is None else await keeper.charged(name)
        while (own := self._open.get(caller)) and own.tag != tag:
            await self._open.pop(caller).abandon()
        if own is None:
            own = _OpenUpload(tag, session.payload())
            if quota is not None and not self._has_place(session.key, state):
                own.borrowed = state.setup.sizes.gradient or state.setup.layout.nbytes
                self._check_loan(name, charged + own.borrowed, quota)
        reserve_for(name, tag)
        if own.in_memory is None:
            own.payload.forget_sections()  # A slice's may have been finished before it gave way.
            part_size = fields.part_size or 0
            own.in_memory = Upload(session, state, form, part_size, tag, own.payload)
            own.in_memory.reservation.holder = own
        self._open[caller] = own
        own.users += 1
        try:
            yield own.in_memory
            # A commit at another replica waits only briefly for a part that has been answered.
            await own.payload.keep_pace()
        finally:
            own.users, own.used_at = own.users - 1, time.monotonic()

    async def drop_stalled(self, since: float) -> None:
        """Their parts are left to expire, since the upload may go on at another replica."""
        for caller, own in list(self._open.items()):
            if not own.users and own.used_at < since:
                self._open.pop(caller).give_way()
                own.payload.close()

    async def drop_session(self, key: SessionKey) -> None:
        callers = [caller for caller in self._open if caller[0] == key]
        for own in [self._open.pop(caller) for caller in callers]:
            await own.abandon()

    def _has_place(self, key: SessionKey, state: State) -> bool:
        """Whether the session's charge covers one more upload, which may never be committed."""
        workers = state.setup.settings.workers
        places = (workers.count or _USUAL_TEAM) if workers else 1
        others = [own for caller, own in self._open.items() if caller[0] == key]
        return sum(own.payload.is_open and not own.borrowed for own in others) < places

    def _check_loan(self, name: str, nbytes: int, quota: int) -> None:
        nbytes += sum(own.borrowed for (key, _), own in self._open.items() if name_of(key) == name)
        if nbytes > quota:
            facts = f"With this upload, its name would take {nbytes:,} bytes of the store"
            raise at_quota(name, "max_stored_bytes", quota, facts)
