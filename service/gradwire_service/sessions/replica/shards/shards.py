"""All that one process does for sharded sessions, and the making and removal of their slices."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

from gradwire.protocol.errors import GradwireError, Unavailable
from gradwire.protocol.layout import Array
from gradwire_service.sessions.machine.shards.asking import SlicedTensors
from gradwire_service.sessions.machine.shards.setups import ShardedSetup, SliceSetup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import PARAMS
from gradwire_service.sessions.replica.payloads import Payload
from gradwire_service.sessions.replica.session import HotSession
from gradwire_service.sessions.replica.shards import anchor, errands
from gradwire_service.sessions.replica.shards.coordinator import Coordinator
from gradwire_service.sessions.replica.shards.exchange import Exchange
from gradwire_service.sessions.replica.shards.pauses import Pauses
from gradwire_service.sessions.replica.shards.slice_session import SliceSession
from gradwire_service.sessions.replica.threads import offload
from gradwire_service.store import (
    SLICES,
    ChunkMissing,
    SessionKey,
    SliceName,
    slice_key,
    slice_prefix,
)

if TYPE_CHECKING:
    from gradwire_service.sessions.replica.replica import Replica

_SWEPT_AT_ONCE = 64


@dataclass
class Memory:
    """What a process remembers of one sharded session, from request to request."""

    keepers: list[str] = field(default_factory=list)
    latest: tuple[str, list[Any]] = field(default_factory=lambda: ("", []))
    """A commit, and the answers to `Latest` there."""
    creating: asyncio.Lock = field(default_factory=asyncio.Lock)


class Shards:
    def __init__(self, replica: "Replica") -> None:
        self._replica, self._journal = replica, replica.journal
        self.address = self._journal.mail.address
        self.exchange = Exchange(self._journal.mail, partial(errands.serve, replica))
        self.pauses = Pauses(self.exchange)
        self._memories: WeakKeyDictionary[HotSession, Memory] = WeakKeyDictionary()
        self._swept = ""

    def coordinator(self, session: HotSession) -> Coordinator:
        return Coordinator(self, session)

    def memory_of(self, session: HotSession) -> Memory:
        return self._memories.get(session) or self._memories.setdefault(session, Memory())

    def slice_of(self, key: SessionKey, state: State, shard: int) -> SliceSession:
        count = len(cast(ShardedSetup, state.setup).shards)
        own = slice_key(SliceName(key, state.ledger.epoch, shard), count)
        return cast(SliceSession, self._replica.session(own))

    def wake_slices(self, session: HotSession) -> None:
        """A commit wakes only the session's own key, so pass that on to its slices' waiters."""
        if session.copy and isinstance(setup := session.state.setup, ShardedSetup):
            for shard in setup.shards:
                if (own := self.slice_of(session.key, session.state, shard)).has_waiters:
                    own.hear_news()

    def turn_to_create(
        self, session: HotSession, state: State
    ) -> AbstractAsyncContextManager[None]:
        """Workers that create a session at once would each take the room for all its slices."""
        return self.memory_of(session).creating if state.setup.is_sharded else nullcontext()

    @asynccontextmanager
    async def creating(
        self, session: HotSession, state: State, params: Array | None
    ) -> AsyncIterator[None]:
        """Store the slices of a new session. They stay only if the body then creates it."""
        whole, key = cast(ShardedSetup, state.setup), session.key
        try:
            async with Payload(self._journal, key) as staged:
                await staged.hold(anchor.of_epoch(state.ledger.epoch).name, anchor.DATA)
                for shard in whole.shards:
                    await self._create(key, state, SliceSetup(whole, shard), params)
                yield
        finally:
            with suppress(GradwireError):  # A later sweep will do it.
                await self.remove_orphans(key)

    async def remove_orphans(self, key: SessionKey) -> None:
        """The slices of a session that was deleted, or that was never made."""
        prefix = after = slice_prefix(key)
        limit = 1  # Most sessions have none.
        while ids := [id for id in await self._listed(after, limit) if id.startswith(prefix)]:
            await self._remove_if_orphans(ids)
            after, limit = ids[-1], _SWEPT_AT_ONCE

    async def sweep(self) -> None:
        """Check the next few slices in the store, for those that an expiry or a crash has left."""
        ids = await self._listed(self._swept, _SWEPT_AT_ONCE)
        self._swept = ids[-1] if len(ids) == _SWEPT_AT_ONCE else ""
        await self._remove_if_orphans(ids)

    async def _create(
        self, key: SessionKey, state: State, setup: SliceSetup, params: Array | None
    ) -> None:
        replica, layout = self._replica, setup.layout
        own = state._replace(setup=setup, loaded=None)
        source = state.loaded and cast(SlicedTensors, state.loaded).source
        with replica.in_flight.reserve(setup.state_bytes if source else 0):
            arrays = {} if params is None else {PARAMS: params[layout.start : layout.stop]}
            if source:
                own = own._replace(loaded=await offload(setup.nbytes, source, setup))
                arrays = own.tensors.stored_arrays()
            session = self.slice_of(key, state, setup.shard)
            if not await replica.start_journal(session, own, arrays, ()):
                raise Unavailable("The store dropped this request's data. Send it again.")

    async def _listed(self, after: str, limit: int) -> list[str]:
        return [id for id, _ in await self._journal.summaries(SLICES, after, limit)]

    async def _remove_if_orphans(self, ids: list[str]) -> None:
        is_anchored: dict[tuple[SessionKey, str], bool] = {}
        for key in (SessionKey(SLICES, id) for id in ids):
            session, epoch, _ = SliceName.of(key)
            if (session, epoch) not in is_anchored:
                is_anchored[session, epoch] = await self._has_anchor(session, epoch)
            if not is_anchored[session, epoch]:
                await self._replica.remove(key)

    async def _has_anchor(self, key: SessionKey, epoch: str) -> bool:
        try:
            await self._journal.fetch(key, [anchor.of_epoch(epoch)], memoryview(bytearray(1)))
        except ChunkMissing:
            return False
        return True
