"""What is stored of a gradient, and of what came of it."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import field

from gradwire_service.optim import Progress
from gradwire_service.sessions.records.base import Amount, Frozen, Natural
from gradwire_service.sessions.records.descent import Finding

Gives = Literal["deltas", "zeros", "params"]


class Arrival(Frozen, frozen=True):
    """A gradient, without its values."""

    worker: str
    step: Natural
    fingerprint: str
    time: float
    upload: str | None = None
    """Identifies a resend that has no `step`, or no body, to be recognized by."""
    weight: Amount = 1.0
    scale: Amount = 1.0
    staleness: Natural | None = None
    clock: Natural = 0
    """In ssp, the worker's gradients so far. One that comes back starts level with the slowest."""
    loss: float | None = None
    diverged: bool = False
    """It was not finite, in a search or a solver. Its values are not stored."""
    options: list[dict[str, Any]] = []
    """This step's own options, `lr` among them: for each of the setup's rules, or for none."""


class Window(Frozen, frozen=True):
    """Totals over the gradients gathered for the next update."""

    count: Natural = 0
    weight: Amount = 0.0
    loss: float | None = None
    loss_weight: Amount = 0.0
    weights: tuple[Amount, ...] = ()
    """Each gradient's, if the aggregator needs them all at once."""
    diverged: bool = False

    def plus(self, arrivals: Sequence[Arrival], keeps_each: bool = False) -> "Window":
        weight, loss, loss_weight = self.weight, self.loss, self.loss_weight
        diverged = self.diverged
        for arrival in arrivals:
            weight += arrival.weight
            diverged |= arrival.diverged
            if arrival.loss is not None and arrival.weight:
                loss_weight += arrival.weight
                share = arrival.weight / loss_weight
                loss = (loss or 0.0) * (1 - share) + arrival.loss * share
        weights = (*self.weights, *(each.weight for each in arrivals)) if keeps_each else ()
        return Window(self.count + 1, weight, loss, loss_weight, weights, diverged)


class Hyperparameters(Frozen, frozen=True):
    """All that an update depends on, besides its gradient and the state."""

    rates: list[float]
    clip_factor: float = 1.0
    options: list[dict[str, Any]] = []
    lossy: bool = False


class Outcome(Frozen, frozen=True):
    """What came of the gradients in a full window."""

    result: Literal["updated", "dropped", "restarted", "moved", "returned"]
    """A move is by deltas that no rule made. A return is to a best point that none reach."""
    progress: Progress = Progress()
    hyperparameters: Hyperparameters | None = field(default=None, name="terms")
    loss: float | None = None
    grad_norm: float | None = None
    update_norm: float | None = None
    damping: float | None = None
    reason: str | None = None
    finding: Finding | None = None
    privacy_cost: Amount | None = None

    @property
    def lr(self) -> float | None:
        return self.hyperparameters.rates[-1] if self.hyperparameters else None


class Receipt(Frozen, frozen=True):
    """The reply that a gradient got, without its arrays. It is kept to answer a resend."""

    step: Natural
    applied: bool
    gives: Gives = "params"
    lr: float | None = None
    grad_norm: float | None = None
    staleness: Natural | None = None
    damping: float | None = None
    restarted: bool | None = None
    reason: str | None = None
