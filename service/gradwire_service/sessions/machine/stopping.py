"""Which point of a run is its best, and when a rule that has no solver is done."""

from msgspec.structs import replace

from gradwire.protocol.layout import Array
from gradwire_service.optim import Box, Ending, Tolerances
from gradwire_service.optim.solvers import endings
from gradwire_service.sessions.records.descent import Descent

# `ftol` looks at several steps, because a rule may cross a valley to the same height.
_QUIET_STEPS = 3
_ROUNDING = {4: 1e-6, 8: 1e-12}  # By the bytes in a value: the share of a loss that means nothing.


def counted(descent: Descent, loss: float | None) -> Descent:
    """After one more evaluation."""
    if loss is None:
        return replace(descent, steps=descent.steps + 1)
    return replace(
        descent,
        steps=descent.steps + 1,
        first_loss=loss if descent.first_loss is None else descent.first_loss,
        best_loss=loss if descent.best_loss is None else min(loss, descent.best_loss),
        recent_losses=(*descent.recent_losses[-_QUIET_STEPS:], loss),
    )


def ties_with_best(descent: Descent, loss: float, itemsize: int) -> bool:
    """Near a minimum, the gradient still tells points apart that the loss cannot."""
    return loss - (descent.best_loss or 0.0) <= _rounding(descent, itemsize)


def is_best_again(descent: Descent, loss: float | None, itemsize: int) -> bool:
    best = descent.best_loss
    return (
        loss is not None and best is not None and abs(loss - best) <= _rounding(descent, itemsize)
    )


def ending_at(
    descent: Descent,
    loss: float | None,
    point: Array,
    gradient: Array,
    box: Box,
    wanted: Tolerances,
) -> Ending | None:
    """`descent` has counted this evaluation. A tolerance counts only at the best point."""
    gtol, ftol = wanted
    is_flat = gtol is not None and box.steepest(point, gradient) <= gtol
    on_gtol = endings.within_gtol(gtol or 0.0)
    if loss is None or descent.best_loss is None:
        return on_gtol if is_flat and descent.best_loss is None else None
    if is_flat and ties_with_best(descent, loss, point.itemsize):
        return on_gtol
    if len(descent.recent_losses) <= _QUIET_STEPS:
        return None
    change = max(abs(earlier - loss) for earlier in descent.recent_losses)
    if ftol is not None and max(change, loss - descent.best_loss) <= ftol * max(abs(loss), 1):
        return endings.within_ftol(ftol)
    has_settled = (is_flat or ftol is not None) and change <= _rounding(descent, point.itemsize)
    is_higher = not ties_with_best(descent, loss, point.itemsize)
    return endings.SETTLED_HIGHER if has_settled and is_higher else None


def _rounding(descent: Descent, itemsize: int) -> float:
    """A loss near zero may be the difference of larger numbers, and have their rounding."""
    size = max(abs(descent.best_loss or 0.0), min(abs(descent.first_loss or 0.0), 1))
    return _ROUNDING[itemsize] * size
