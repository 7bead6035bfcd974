"""What is stored of a run that looks for a minimum: one with `stop`, or with a solver."""

from gradwire_service.optim import Ending
from gradwire_service.sessions.records.base import Frozen, Natural


class Descent(Frozen, frozen=True):
    """How far the run has come. Its losses are the objective's, so lower is always better."""

    steps: Natural = 0
    """The evaluations that count against `max_steps`."""
    first_loss: float | None = None
    best_loss: float | None = None
    best_slope: float | None = None
    """The steepest part of the gradient at the best point, as `gtol` measures it."""
    workers: Natural = 0
    """How many shared the latest loss. With more or fewer, it would be another function."""
    recent_losses: tuple[float, ...] = ()
    is_searching: bool = False
    """Whether a solver named the current point, and so can back away from it."""
    ending: Ending | None = None


class MemoryChanges(Frozen, frozen=True):
    """What a move did to the solver's memory, besides adding the arrays that its event holds."""

    dropped: tuple[str, ...] = ()
    aliases: dict[str, str] = {}
    """Entries that are the `point`, the `gradient`, or an earlier entry by its stored name."""


class Finding(Frozen, frozen=True):
    """What one evaluation came to."""

    descent: Descent
    is_best: bool = False
    memory: MemoryChanges = MemoryChanges()
