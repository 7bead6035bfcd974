"""The test of convergence for sessions that can have no `stop`, as with a lossy `wire`."""

import math
from collections import deque

import numpy as np

from gradwire.minimizer.domain import Domain
from gradwire.minimizer.objective import Evaluation
from gradwire.protocol.layout import Rows
from gradwire.stepping.replies import StepReply
from gradwire.trees import name_leaves

# `ftol` looks at several updates, because Rprop may cross a valley to the same height and then
# stand still for a step.
_QUIET_UPDATES = 3


class LocalStop:
    def __init__(self, domain: Domain, gtol: float | None, ftol: float | None) -> None:
        self._domain, self._gtol, self._ftol = domain, gtol, ftol
        self._losses: deque[float] = deque(maxlen=_QUIET_UPDATES)

    def note(self, found: Evaluation, reply: StepReply) -> None:
        if reply.restarted:
            self._losses.clear()
        elif reply.grad_norm is not None:  # An accumulated gradient has none.
            self._losses.append(found.loss)

    def convergence(self, found: Evaluation) -> str | None:
        """The reason to stop at this point, if there is one."""
        if not math.isfinite(found.loss):
            return None
        if self._gtol is not None and self._is_flat(found, self._gtol):
            return f"Converged: the gradient is within gtol={self._gtol:g}."
        if self._ftol is None or len(self._losses) < _QUIET_UPDATES:
            return None
        change = max(abs(loss - found.loss) for loss in self._losses)
        is_quiet = change <= self._ftol * max(abs(found.loss), 1)
        return (
            f"Converged: the loss changes by less than ftol={self._ftol:g}." if is_quiet else None
        )

    def _is_flat(self, found: Evaluation, gtol: float) -> bool:
        """A component that a bound holds back does not count."""
        point, slopes = name_leaves(found.x), []
        for name, slope in name_leaves(found.jac).items():
            if isinstance(slope, Rows):
                slope = slope.values
            elif self._domain.bounds and name in self._domain.sides:
                x, (low, high) = point[name], self._domain.sides[name]
                slope = slope.reshape(x.shape)
                slope = np.where(np.where(slope > 0, x <= low, x >= high), 0, slope)
            slopes.append(slope)
        return bool(slopes) and all((np.abs(slope) <= gtol).all() for slope in slopes)
