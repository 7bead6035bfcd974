"""How small a change in the loss can be seen at the origin of `lbfgs`, and which ones matter."""

import math

import numpy as np

from gradwire_service.optim.box import Box
from gradwire_service.optim.solvers.audit import Limits
from gradwire_service.optim.solvers.curvature import dot
from gradwire_service.optim.solvers.descent_state import State

_EPS_OF_FLOAT32 = float(np.finfo(np.float32).eps)


class Precision:
    """It holds until the origin moves."""

    def __init__(self, state: State, box: Box, ftol: float | None) -> None:
        self._state, progress = state, state.progress
        self.eps = float(np.finfo(state.point.dtype).eps)
        self.free = ~box.blocks(state.point, state.gradient)
        self._tolerated = (ftol or 0) * max(abs(progress.loss), 1)
        self.gained = max(progress.first_loss - progress.loss, 0)
        # A loss that falls to zero needs another scale. A wild start must not make that one huge.
        self._unit = min(self.gained, 1)
        terms = np.multiply(state.gradient, state.point, dtype=np.float64)
        terms *= self.free
        of_point = math.sqrt(dot(terms, terms))
        # A caller may compute its loss in float32, even in a float64 session.
        losses = np.array([progress.first_loss, progress.loss])
        is_coarse = self.gained and (losses.astype(np.float32) == losses).all()
        of_loss = 4 * abs(progress.loss) * (_EPS_OF_FLOAT32 if is_coarse else self.eps)
        self.rounding = of_loss + self.eps * (of_point + self.eps * self._unit)

    @property
    def noise(self) -> float:
        return max(self.rounding, self._state.audit.noise)

    @property
    def visible(self) -> float:
        """A gain that stands out from the noise."""
        return 4 * self.noise

    @property
    def worthwhile(self) -> float:
        """The least gain that the run goes on for."""
        return max(self.visible, self._tolerated)

    @property
    def limits(self) -> Limits:
        progress = self._state.progress
        loss, terms = abs(progress.loss), min(progress.term_size, max(abs(progress.first_loss), 1))
        negligible = max(self.rounding, 1e-8 * min(loss, self.gained), self.eps * self._unit)
        of_cancelling = max(1e-12, 2 * self.eps) * max(self._unit, terms)
        harmful = max(100 * self.rounding, 2e-6 * loss, of_cancelling)
        return Limits(self.rounding, negligible, harmful)

    def is_flat(self) -> bool:
        """Whether no worthwhile gain can be left, judged without the model.

        It supposes that changing a parameter by its own size would double the loss, or undo all
        that has been gained. A loss that has all but vanished is taken to be at its least.
        """
        state, loss = self._state, abs(self._state.progress.loss)
        if loss <= max(self._tolerated, self.eps**1.5 * self._unit):
            return True
        slope = dot(abs(state.gradient) * self.free, np.maximum(abs(state.point), 1))
        return slope * slope <= 4 * max(min(loss, self.gained), self.worthwhile) * self.worthwhile
