"""The function that a session minimizes: the caller's loss, with its sign and any L2 penalty."""

from collections.abc import Sequence

import numpy as np

from gradwire.protocol.layout import Array, Indices, Layout
from gradwire_service.optim import Rule
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.arrays.vectors import Vector


class Objective:
    def __init__(self, layout: Layout, rules: Sequence[Rule], group_of: Indices) -> None:
        self._layout = layout
        maximizes = np.array([rule.maximize for rule in rules])[group_of]
        self.sign = -1.0 if maximizes.any() else 1.0
        # Decoupled decay is the gradient of no penalty, so it has no part here.
        decays = [0.0 if rule.decoupled_weight_decay else rule.weight_decay for rule in rules]
        self._decays = np.array(decays, layout.dtype)[group_of]
        self._has_penalty = bool(self._decays.any())

    def is_same_as(self, other: "Objective") -> bool:
        return self.sign == other.sign and np.array_equal(self._decays, other._decays)

    def loss(self, given: float, point: Array) -> float:
        if not self._has_penalty:
            return self.sign * given
        squares = np.square(point, dtype=np.float64)
        return self.sign * given + float(self._each(self._decays) @ squares) / 2

    def gradient(self, given: Vector, point: Array) -> Array:
        """Over the whole layout. A tensor that was left out gets zeros, and so stands still."""
        selection, gradient = given.packed
        if not selection.is_everything:
            zeros = arithmetic.zeros(self._layout.everything)
            gradient = arithmetic.scatter(given.packed, zeros).values
        gradient = -gradient if self.sign < 0 else gradient
        if self._has_penalty:
            decays = np.zeros_like(self._decays)
            decays[selection.tensors] = self._decays[selection.tensors]
            gradient = gradient + self._each(decays) * point
        return gradient

    def hessian(self, given: Array, damping: float) -> Array:
        hessian: Array = given * (self.sign / 2)
        hessian += hessian.T
        hessian[np.diag_indices(len(hessian))] += self._each(self._decays) + np.float64(damping)
        return hessian

    def _each(self, by_tensor: Array) -> Array:
        return by_tensor.repeat(self._layout.sizes)
