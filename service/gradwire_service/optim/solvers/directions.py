"""The lines that `lbfgs` goes along, within the bounds."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.box import Box
from gradwire_service.optim.solvers import curvature
from gradwire_service.optim.solvers.box_quadratic import minimize_in_box
from gradwire_service.optim.solvers.curvature import Pair, dot

MOST_FOR_MATRIX = 128
"""With this many parameters or fewer, the model's minimum in the box is found exactly."""
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def steepest(point: Array, gradient: Array, box: Box, gain: float) -> Array:
    """Straight downhill, for when no curvature is known.

    The step goes to the bottom of a parabola that is `gain` deep, or has length 1 if that is not
    positive. It is no longer than the point is from the origin, or than 1 if that is more.
    """
    downhill: Array = np.where(box.blocks(point, gradient), 0, -gradient).astype(np.float64)
    downhill /= abs(downhill).max()
    downhill /= np.linalg.norm(downhill)
    longest = max(dot(point, point) ** 0.5, 1)
    length = np.divide(2 * gain, -dot(gradient, downhill)) if gain > 0 else 1.0
    shortest = 100 * np.finfo(point.dtype).eps * dot(abs(point), abs(downhill))
    downhill *= min(max(length, shortest), longest)
    return downhill


def to_minimum(
    pairs: Sequence[Pair], diagonal: Array, point: Array, gradient: Array, box: Box
) -> Array:
    """The step to the lowest point of the model in the box, or near it if the model is large."""
    if len(point) <= MOST_FOR_MATRIX:
        step = -curvature.solve(pairs, diagonal, gradient, None)
        low, high = (np.subtract(side, point, dtype=np.float64) for side in box)
        if ((low <= step) & (step <= high)).all():
            return step
        with suppress(np.linalg.LinAlgError):
            step = minimize_in_box(curvature.matrix(pairs, diagonal), gradient, low, high)
            if dot(gradient, step) < 0:
                return step
    return _by_projection(pairs, diagonal, point, gradient, box)


def _by_projection(
    pairs: Sequence[Pair], diagonal: Array, point: Array, gradient: Array, box: Box
) -> Array:
    """Parameters that their own slope takes to a bound go there. The model moves the others.

    Bertsekas 1982, "Projected Newton methods for optimization problems with simple constraints".
    """
    gaps = np.where(gradient > 0, box.low, box.high) - point
    free = abs(gradient) < abs(gaps) * diagonal
    step = -curvature.solve(pairs, diagonal, gradient, None if free.all() else free)
    np.copyto(step, gaps, where=~free)
    step[box.blocks(point, -step)] = 0
    return step


def uphill(point: Array, gradient: Array, diagonal: Array, box: Box, rise: float) -> Array:
    """A step that moves every parameter, and that should raise the loss by about `rise`.

    The shares are uneven, so that errors in the gradient do not cancel.
    """
    shares = (0.5 + np.arange(len(point)) * _GOLDEN_RATIO % 1) * (rise / max(len(point), 1))
    step: Array = np.fmin(shares / abs(gradient), np.sqrt(2 * shares / diagonal))
    eps = float(np.finfo(point.dtype).eps)
    np.fmin(step, eps**0.25 * np.maximum(abs(point), 1), out=step)
    # A slope of exactly zero may be a term that was left out, so its curvature is no guide.
    np.maximum(step, abs(point) * np.where(gradient == 0, eps ** (1 / 3), 8 * eps), out=step)
    step[(gradient < 0) | ((gradient == 0) & (point >= box.high))] *= -1
    return step
