"""How small a change in the loss can be seen at the origin of `lbfgs`, and which ones matter."""

import math

import numpy as np

from gradwire_service.optim.box import Box
from gradwire_service.optim.solvers.audit import Limits
from gradwire_service.optim.solvers.curvature import dot
from gradwire_service.optim.solvers.descent_state import State


class Precision:
    """It holds until the origin moves."""

    def __init__(self, state: State, box: Box) -> None:
        self._state, progress = state, state.progress
        self.eps = float(np.finfo(state.point.dtype).eps)
        self.free = ~box.blocks(state.point, state.gradient)
        self.gained = max(progress.first_loss - progress.loss, 0)
        # A loss that falls to zero needs another scale. A wild start must not make that one huge.
        self._unit = min(self.gained, 1)
        terms = np.multiply(state.gradient, state.point, dtype=np.float64)
        terms *= self.free
        of_point = math.sqrt(dot(terms, terms))
        self.rounding = self.eps * (4 * abs(progress.loss) + of_point + self.eps * self._unit)

    @property
    def noise(self) -> float:
        return max(self.rounding, self._state.audit.noise)

    @property
    def visible(self) -> float:
        """A gain that stands out from the noise."""
        return 4 * self.noise

    @property
    def limits(self) -> Limits:
        progress = self._state.progress
        loss, terms = abs(progress.loss), min(progress.term_size, max(abs(progress.first_loss), 1))
        negligible = max(self.rounding, 1e-8 * min(loss, self.gained), self.eps * self._unit)
        of_cancelling = max(1e-12, 2 * self.eps) * max(self._unit, terms)
        # A loss that was computed in float32 is not noisy, even in a float64 session.
        harmful = max(100 * self.rounding, 2e-6 * loss, of_cancelling)
        return Limits(self.rounding, negligible, harmful)

    def is_flat(self, gain: float) -> bool:
        """Whether no more than `gain` can be left, judged without the model.

        It takes the loss to be curved enough to double when a parameter changes by its own size.
        """
        state, loss = self._state, abs(self._state.progress.loss)
        slope = dot(abs(state.gradient) * self.free, np.maximum(abs(state.point), 1))
        return loss <= 4 * gain or slope * slope <= 4 * loss * gain
