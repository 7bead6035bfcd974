"""Reservations of a capped store's space, kept in the store for all processes to see.

A promise reserves space for a session as long as it lives. A claim reserves space for one write.
Promises can be rebuilt from the sessions, and release 0.1.0 ignores both. The store only keeps
them and adds them up; the `sessions` package decides what they allow.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from .charges import Charges
from .journal import SessionKey


class Promise(NamedTuple):
    """The bytes that one session can count on."""

    snapshot: int
    """For its snapshot, at the largest."""
    journal: int
    """For the records since its snapshot."""
    stored: int
    """What its present snapshot takes."""
    commit: str
    """That snapshot's commit. If the session has a newer snapshot, this promise is out of date."""

    @property
    def owed(self) -> int:
        """The promised bytes that the present snapshot does not take."""
        return max(0, self.snapshot - self.stored) + self.journal


class Space(NamedTuple):
    """One node of a store that has a cap: a Redis primary, or SQLite's disk."""

    free: int
    margin: int
    """How much of `free` the store needs for itself."""
    owed: int
    """The sum of `Promise.owed` over the node's sessions."""
    largest: int
    """The largest `Promise.snapshot` on any node, since sessions can move between them."""
    claims: dict[str, int]
    """The bytes of each claim on the node, the oldest first."""
    unpromised: int
    """How many sessions, on any node, have no promise."""


class Entry(NamedTuple):
    """A session's promise, with what is needed to tell whether it is out of date."""

    key: SessionKey
    promise: Promise | None
    commit: str
    """The commit of the session's snapshot."""
    records: int
    """How many records follow the snapshot."""


class Fullness(NamedTuple):
    """The whole store, over all its nodes. None is for what it does not have or does not tell."""

    used: int | None
    cap: int | None


class Accounts(ABC):
    """The promises and claims of one store. A session's promise is removed with the session.

    Call `space` before any other coroutine but `fullness`, since SQLite makes its tables then.
    """

    charges: Charges

    @abstractmethod
    async def fullness(self) -> Fullness: ...

    @abstractmethod
    def node_of(self, key: SessionKey) -> object:
        """Identifies the session's node. Sessions on one node share its cap."""

    @abstractmethod
    async def space(self, key: SessionKey) -> Space | None:
        """The node that holds this session, or would; None if it has no known cap."""

    @abstractmethod
    async def promise(self, key: SessionKey, promise: Promise) -> None:
        """Replace the session's promise, if the session exists."""

    @abstractmethod
    async def claim(self, key: SessionKey, name: str, nbytes: int) -> None:
        """Reserve bytes on the session's node. The claim expires after `CLAIM_SECONDS`.

        Making it again renews it, and keeps its place among the others.
        """

    @abstractmethod
    async def release(self, name: str) -> None:
        """Take a claim back."""

    @abstractmethod
    async def entries(self, after: SessionKey | None, limit: int) -> list[Entry]:
        """The next sessions of all owners, in a fixed order. Empty only at the end."""

    @abstractmethod
    async def size(self, key: SessionKey) -> int:
        """The bytes of the session's snapshot and records, with their chunks."""
