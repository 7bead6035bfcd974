"""What a worker policy is: it says what becomes of each caller's gradient, and when."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Set
from typing import ClassVar, Literal

import msgspec

from gradwire.protocol.errors import Invalid
from gradwire_service.optim import Sizes
from gradwire_service.sessions.config.settings import Settings
from gradwire_service.sessions.machine.workers.roster import Roster
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.steps import Arrival, Receipt


class Apply(msgspec.Struct, frozen=True):
    """Put the gradient into the window now."""

    arrival: Arrival
    wake: bool = False
    """Whether others may be waiting for it."""


class Hold(msgspec.Struct, frozen=True):
    """Keep the gradient in the open round."""

    arrival: Arrival


class Decline(msgspec.Struct, frozen=True):
    arrival: Arrival
    reason: str
    is_stored: bool = True
    """Whether its sender is noted among the members."""


class Blocked(msgspec.Struct, frozen=True):
    """Nothing can happen until other workers act."""

    missing: Callable[[], list[str]]
    unseen: int
    """How many more are awaited whose names are not known."""


Placement = Apply | Hold | Decline | Blocked
Duplex = Literal["deltas", "round", "params"]


class Policy(ABC):
    """A policy only reads the ledger. Its `now` is the time to measure waits by."""

    gives_deltas: ClassVar[bool] = True
    """If not, other callers' updates come in between, and replies hold the parameters."""
    holds_rounds: ClassVar[bool] = False
    has_team: ClassVar[bool] = True
    """If not, nobody holds a place, so there is no joining, leaving or roll call."""
    lets_senders_go: ClassVar[bool] = False
    """Whether a step may say `wait: false`."""
    history_counts_rounds: ClassVar[bool] = False
    """If so, a step that a restore, new parameters or lost data takes is none of the history's."""
    duplex: ClassVar[Duplex | None] = "deltas"
    """What can come down while a gradient goes up: its deltas, its round's, or the parameters."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def has_unattended_rounds(self) -> bool:
        """Whether a round may have no waiting step to close it."""
        return self.holds_rounds and self.lets_senders_go

    @abstractmethod
    def caller(self, worker: str | None, step: int | None) -> str:
        """The name among the ledger's members of whoever sent these fields."""

    def bring_up_to_date(
        self, ledger: Ledger, step: int, stamp: str | None, is_resend: bool
    ) -> Receipt | None:
        """The receipt for a caller that must take the parameters before it can send anything."""
        return None

    @abstractmethod
    def place(self, ledger: Ledger, arrival: Arrival, stamp: str | None, now: float) -> Placement:
        """What to do with a gradient that is new and valid."""

    def round_closes_at(self, ledger: Ledger, now: float) -> float | Blocked:
        return now

    def is_round_overdue(self, ledger: Ledger, now: float) -> bool:
        """Whether an unattended round must close before anything else happens."""
        return False

    def is_whole_round(self, ledger: Ledger, senders: Set[str], now: float) -> bool:
        """Whether the open round is likely to close with the gradients of just these workers."""
        return False

    def roster(self, ledger: Ledger, now: float) -> Roster:
        assert self.settings.workers
        return Roster(ledger, self.settings.workers, now)

    def to_forget(self, roster: Roster, max_workers: int) -> str | None:
        """The member that makes room for a new name, if any should."""
        return None

    def awaited(self, roster: Roster) -> tuple[set[str], list[str]]:
        """For show: the workers that are too far ahead, and those that are waited for."""
        return set(), []

    def starting_clock(self, roster: Roster, worker: str) -> int:
        return 0

    def held_bytes(self, sizes: Sizes) -> int:
        return 0


class TeamPolicy(Policy):
    """What the policies for several workers have in common."""

    def __init__(self, settings: Settings) -> None:
        assert settings.workers
        self.settings, self.workers = settings, settings.workers

    def caller(self, worker: str | None, step: int | None) -> str:
        if worker is None or step is None:
            raise Invalid("This session has workers, so each step needs its worker and its step.")
        return worker

    def place(self, ledger: Ledger, arrival: Arrival, stamp: str | None, now: float) -> Placement:
        reason = self.too_late(ledger, arrival)
        if arrival.step < ledger.replaced_at:
            reason = (
                "This gradient is from before the parameters were replaced or a worker was dropped."
            )
        elif not reason and stamp and ledger.holds(arrival.step, stamp) is None:
            reason = (
                "This gradient is too old to tell whether the store has lost data since its step."
            )
        return Decline(arrival, reason) if reason else self.accept(ledger, arrival, now)

    @abstractmethod
    def too_late(self, ledger: Ledger, arrival: Arrival) -> str | None:
        """Why this mode cannot use the gradient, if it cannot."""

    @abstractmethod
    def accept(self, ledger: Ledger, arrival: Arrival, now: float) -> Placement: ...

    def held_bytes(self, sizes: Sizes) -> int:
        """A waiting gradient from each worker."""
        return (self.workers.count or 0) * (sizes.gradient + sizes.coded)
