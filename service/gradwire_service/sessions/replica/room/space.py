"""Keeps a store that has a cap below it, with room left for every session's next snapshot.

Each session has a promise: its largest snapshot, and the records of one update. Beside all the
promises, there must be room to write one more snapshot, since the old one goes only once the new
one is whole. What is left is spare, and lets journals grow longer. So:

- A session may always write within its promise.
- It may write more while there is spare room. Otherwise it takes a snapshot first.
- Nothing is spare until sessions from before the cap have their promises.
- Snapshots take turns, unless there is spare room for them.
- A session is made, or grows, only from spare room. See `promises.py`.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Self

from gradwire.protocol.errors import GradwireError, StoreFull
from gradwire_service.sessions.replica.names import unique_name
from gradwire_service.sessions.replica.renewals import Renewal, remove_soon
from gradwire_service.store import Accounts, Promise, SessionKey, Space, stored

_SHARES = 32
"""Between two measurements, a process uses one such share of the spare room at most."""
_UNLIMITED = 1 << 62
_IDLE_MEASURE_SECONDS = 10
_POLL_SECONDS = 0.01
_SNAPSHOT = "snapshot "


def spare(space: Space, before: str | None = None) -> int:
    """The room that nothing has a right to. With `before`, only the claims older than it count."""
    snapshots, others = _claimed(space, before)
    return space.free - space.margin - space.owed - others - max(space.largest, snapshots)


def claimed_by_snapshots(space: Space) -> int:
    return _claimed(space, None)[0]


def without_snapshots(space: Space) -> Space:
    claims = {name: n for name, n in space.claims.items() if not name.startswith(_SNAPSHOT)}
    return space._replace(claims=claims)


def _claimed(space: Space, before: str | None) -> tuple[int, int]:
    names = list(takewhile(lambda name: name != before, space.claims))
    snapshots = sum(space.claims[name] for name in names if name.startswith(_SNAPSHOT))
    return snapshots, sum(space.claims[name] for name in names) - snapshots


class Claim:
    """Within `async with`, reserves room in the store for a write. All processes can see it."""

    def __init__(self, accounts: Accounts, key: SessionKey, name: str, nbytes: int) -> None:
        self._accounts, self._key, self.name, self._nbytes = accounts, key, name, nbytes

    async def __aenter__(self) -> Self:
        self._renewing = Renewal(self._make, stored.CLAIM_SECONDS)
        try:
            await self._make()
        except BaseException:  # The store may have taken it all the same.
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._renewing.cancel()
        await remove_soon(partial(self._accounts.release, self.name), stored.CLAIM_SECONDS)

    async def _make(self) -> None:
        await self._accounts.claim(self._key, self.name, self._nbytes)


@dataclass
class NodeRoom:
    """What this process knows of one node of the store."""

    key: SessionKey
    """Any session on it."""
    space: Space | None = None
    measured_at: float = 0.0
    credit: int = 0
    """What may be written beyond promises before the next measurement."""
    was_used: bool = False
    was_short: bool = False
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)


class Room:
    def __init__(self, accounts: Accounts) -> None:
        self.accounts = accounts
        self.nodes: dict[object, NodeRoom] = {}
        self.is_surveyed = False
        """Whether each session that can have a promise got one, since the store has had a cap."""

    def node(self, key: SessionKey) -> NodeRoom:
        if (node := self.nodes.get(name := self.accounts.node_of(key))) is None:
            node = self.nodes[name] = NodeRoom(key)
        return node

    def lacks_promises(self, space: Space | None) -> bool:
        """If so, `spare` counts room that some sessions need."""
        return bool(space and space.unpromised > 0 and not self.is_surveyed)

    async def measure(self, key: SessionKey) -> Space | None:
        node, space = self.node(key), await self.accounts.space(key)
        node.space, node.measured_at, node.was_used = space, time.monotonic(), False
        node.credit = self._lendable(space) // _SHARES if space else _UNLIMITED
        return space

    async def take(self, key: SessionKey, nbytes: int) -> bool:
        """Whether there is spare room for these bytes. It asks the store only if that is close."""
        if self.take_credit(key, nbytes):
            return True
        node, space = self.node(key), await self.measure(key)
        if space and nbytes > self._lendable(space):
            node.was_short = True
            return False
        node.credit, node.was_used = node.credit - nbytes, True
        return True

    def take_credit(self, key: SessionKey, nbytes: int) -> bool:
        """Whether these bytes are within this process's share of the spare room."""
        if nbytes > (node := self.node(key)).credit:
            return False
        node.credit, node.was_used = node.credit - nbytes, True
        return True

    async def promise(self, key: SessionKey, promise: Promise) -> None:
        """Store a promise, if the store has a cap. If that fails, a later survey repairs it."""
        if self.node(key).space:
            with suppress(GradwireError):
                await self.accounts.promise(key, promise)

    def forget_credit(self, key: SessionKey) -> None:
        """The store has refused a write, so the last measurement no longer holds."""
        self.node(key).credit = -1

    @asynccontextmanager
    async def for_snapshot(self, key: SessionKey, nbytes: int) -> AsyncIterator[None]:
        """Wait until a snapshot of this size may be written. Raises `StoreFull` if it never may."""
        if nbytes > self.node(key).credit:
            await self.measure(key)
        if self.take_credit(key, nbytes):
            yield
        else:
            async with self.turn(key, nbytes):
                yield

    @asynccontextmanager
    async def turn(self, key: SessionKey, nbytes: int) -> AsyncIterator[None]:
        """A place in the node's queue of snapshots. With no bytes, it waits for all before it."""
        node = self.node(key)
        claim = Claim(self.accounts, key, _SNAPSHOT + unique_name(), max(nbytes, 1))
        async with AsyncExitStack() as stack:
            async with node.queue:  # One claim of each process waits, so that few poll the store.
                await stack.enter_async_context(claim)
                while (space := await self.measure(key)) and _claimed(space, claim.name)[0]:
                    if 0 < nbytes <= spare(space, claim.name):
                        break
                    await asyncio.sleep(_POLL_SECONDS)
            if space and nbytes > space.free:
                node.was_short = True
                raise StoreFull(
                    f"This session must write a snapshot of {nbytes:,} bytes to go on, and the "
                    f"store has {space.free:,} free. Delete some sessions, or give it more room."
                )
            yield

    async def refresh(self) -> None:
        """Measure in the background, so that a step seldom has to."""
        for name, node in list(self.nodes.items()):
            if name != self.accounts.node_of(node.key):  # A migration or a failover.
                del self.nodes[name]
            elif node.was_used or time.monotonic() - node.measured_at > _IDLE_MEASURE_SECONDS:
                await self.measure(node.key)

    def _lendable(self, space: Space) -> int:
        return min(0, spare(space)) if self.lacks_promises(space) else spare(space)
