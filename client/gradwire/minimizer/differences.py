"""A gradient by finite differences, from points inside the bounds."""

from collections.abc import Callable

import numpy as np

from gradwire.minimizer.domain import Domain
from gradwire.protocol.layout import Array
from gradwire.trees import Tree, map_leaves


def central_differences(
    loss_at: Callable[[Tree], float], x: Tree, loss: float, domain: Domain, step: float | None
) -> Tree:
    """Two calls for each parameter.

    Forward differences take one, but near a minimum their error is as large as the gradient, and
    the solver would rightly give up on it as wrong.
    """
    point = map_leaves(np.copy, x)

    def gradient_of(name: str, leaf: Array) -> Array:
        lows, highs = (np.broadcast_to(side, leaf.shape) for side in domain.sides[name])
        relative_step = float(np.finfo(leaf.dtype).eps) ** (1 / 3)
        gradient = np.zeros_like(leaf)
        for index in np.ndindex(leaf.shape):
            here, low, high = float(leaf[index]), float(lows[index]), float(highs[index])
            rises = {}
            for offset in _offsets(here, low, high, step or relative_step * max(abs(here), 1)):
                leaf[index] = min(max(here + offset, low), high)
                if distance := float(leaf[index]) - here:  # As rounding has left it.
                    rises[distance] = loss_at(point) - loss
            leaf[index], gradient[index] = here, _slope(rises)
        return gradient

    return domain.like_gradient(point, gradient_of)


def _offsets(here: float, low: float, high: float, step: float) -> tuple[float, float]:
    """One to each side or, near a bound, both to the side with more room."""
    below, above = here - low, high - here
    if min(below, above) >= step:
        return -step, step
    far = min(2 * step, above) if above >= below else -min(2 * step, below)
    return far / 2, far


def _slope(rises: dict[float, float]) -> float:
    """At zero, of the parabola through zero and these points. Equal bounds leave it none."""
    if len(rises) < 2:
        return sum(rise / distance for distance, rise in rises.items())
    (a, rise_a), (b, rise_b) = rises.items()
    return (rise_a * b / a - rise_b * a / b) / (b - a)
