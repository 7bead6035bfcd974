"""The room that a store has promised to its sessions, kept in the store for all processes to see.

These figures are derived from the sessions, and can be rebuilt from them. Release 0.1.0 ignores
them. The store only keeps and adds them up; `sessions/room.py` decides what they allow.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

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
    """Of that snapshot. If the session has another by now, this promise is out of date."""

    @property
    def owed(self) -> int:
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
    key: SessionKey
    promise: Promise | None
    commit: str
    """Of the session's snapshot."""
    records: int
    """How many follow the snapshot."""


class Accounts(ABC):
    """Call `space` before the rest. A session's promise is removed with the session."""

    @abstractmethod
    def node_of(self, key: SessionKey) -> object:
        """Equal for the sessions that share a cap."""

    @abstractmethod
    async def space(self, key: SessionKey) -> Space | None:
        """The node that holds this session, or would; None if it has no known cap."""

    @abstractmethod
    async def promise(self, key: SessionKey, promise: Promise) -> None:
        """Replace the session's promise, if the session exists."""

    @abstractmethod
    async def claim(self, key: SessionKey, name: str, nbytes: int) -> None:
        """Announce a write to the session's node. The claim expires after `CLAIM_SECONDS`.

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
