"""Which point of a run is its best, and when a rule that has no solver is done."""

from typing import NamedTuple

from msgspec.structs import replace

from gradwire_service.optim import Ending, Tolerances
from gradwire_service.optim.solvers import endings
from gradwire_service.sessions.records.descent import Descent

# `ftol` looks at several steps, because a rule may cross a valley to the same height.
_QUIET_STEPS = 3
_ROUNDING = {4: 1e-6, 8: 1e-12}  # By the bytes in a value: the share of a loss that means nothing.


class Reading(NamedTuple):
    """What one evaluation says of its point. Either may be missing, or was not finite."""

    loss: float | None
    slope: float | None
    """The steepest part of the gradient, as `gtol` measures it."""
    itemsize: int


def counted(descent: Descent, reading: Reading, gtol: float | None) -> tuple[Descent, bool]:
    """After one more evaluation; and whether that is now the best."""
    loss, slope, _ = reading
    descent = replace(descent, steps=descent.steps + 1)
    if loss is None:
        return descent, False
    first = loss if descent.first_loss is None else descent.first_loss
    recent = (*descent.recent_losses[-_QUIET_STEPS:], loss)
    descent = replace(descent, first_loss=first, recent_losses=recent)
    is_best = descent.best_loss is None or loss < descent.best_loss
    # Near a minimum, the gradient still tells points apart that the loss cannot.
    is_flat = _is_within(slope, gtol)
    if ties_with_best(descent, reading) and is_flat != _is_within(descent.best_slope, gtol):
        is_best = is_flat
    return replace(descent, best_loss=loss, best_slope=slope) if is_best else descent, is_best


def ties_with_best(descent: Descent, reading: Reading) -> bool:
    best, loss = descent.best_loss, reading.loss
    if best is None or loss is None:
        return False
    return abs(loss - best) <= _rounding(descent, reading.itemsize)


def is_best_again(descent: Descent, reading: Reading) -> bool:
    """Whether this looks like the same function, at its best point."""
    slope = descent.best_slope or 0.0
    return ties_with_best(descent, reading) and _is_within(reading.slope, 2 * slope)


def ending_at(descent: Descent, reading: Reading, wanted: Tolerances) -> Ending | None:
    """`descent` has counted this evaluation. A tolerance counts only at the best point."""
    (gtol, ftol), loss, best = wanted, reading.loss, descent.best_loss
    is_flat, is_tie = _is_within(reading.slope, gtol), ties_with_best(descent, reading)
    if is_flat and (is_tie or best is None):
        return endings.within_gtol(gtol or 0.0)
    if loss is None or best is None or len(descent.recent_losses) <= _QUIET_STEPS:
        return None
    change = max(abs(earlier - loss) for earlier in descent.recent_losses)
    if ftol is not None and max(change, loss - best) <= ftol * max(abs(loss), 1):
        return endings.within_ftol(ftol)
    has_settled = (is_flat or ftol is not None) and change <= _rounding(descent, reading.itemsize)
    return endings.SETTLED_HIGHER if has_settled and not is_tie else None


def _is_within(slope: float | None, limit: float | None) -> bool:
    return slope is not None and limit is not None and slope <= limit


def _rounding(descent: Descent, itemsize: int) -> float:
    """A loss near zero may be the difference of larger numbers, and have their rounding."""
    size = max(abs(descent.best_loss or 0.0), min(abs(descent.first_loss or 0.0), 1))
    return _ROUNDING[itemsize] * size
