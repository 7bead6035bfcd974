"""What each name's sessions count for against its quotas, kept in the store for all to see.

A charge lasts as long as its session. A hold stands in for one while the session is being made or
grown. Charges can be rebuilt from the sessions, and release 0.1.0 ignores both.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from .journal import SessionKey


class Charge(NamedTuple):
    """The bytes that one session counts for, with those of its slices."""

    nbytes: int
    number: int
    """The record after which that was worked out."""
    commit: str
    """The commit of the session's snapshot. If it has a newer one, this charge is out of date."""


class Usage(NamedTuple):
    """One name's totals, with its holds."""

    sessions: int
    nbytes: int
    uncharged: int
    """Sessions that have neither a charge nor a hold, less charges that have no session."""


class Verdict(NamedTuple):
    is_granted: bool
    before: Usage
    more_sessions: int
    more_bytes: int
    """What the hold adds, or would have."""


class Charges(ABC):
    @abstractmethod
    async def usage(self, owner: str) -> Usage: ...

    @abstractmethod
    async def hold(
        self,
        key: SessionKey,
        token: str,
        nbytes: int,
        most_sessions: int | None = None,
        most_bytes: int | None = None,
    ) -> Verdict:
        """Count the session at `nbytes` or more, unless that raises a total to above its bound.

        The check and the hold are one atomic step. Several holds on one session count once.
        A hold expires after `CLAIM_SECONDS`, and making it again renews it.
        """

    @abstractmethod
    async def release(self, token: str) -> None:
        """Take a hold back."""

    @abstractmethod
    async def put(self, key: SessionKey, charge: Charge, up_to: int) -> None:
        """Set the charge of a session that exists, unless it has one from after record `up_to`."""

    @abstractmethod
    async def read(self, keys: Sequence[SessionKey]) -> list[Charge | None]: ...

    @abstractmethod
    async def prune(self, owner: str) -> None:
        """Drop the charges that release 0.1.0 leaves behind when it deletes a session."""
