"""The quadratic that a gradient and a Hessian describe, and its lowest point within a radius.

Moré and Sorensen 1983, "Computing a trust region step".
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.box import Box
from gradwire_service.optim.solvers.box_quadratic import minimize_in_box

_EPSILON = float(np.finfo(float).eps)
# A singular Hessian needs one of these shares added to its diagonal, and more if it was rounded to
# float32 or came from finite differences. One that needs more than the last is indefinite.
_RIDGES = (0.0, 1e-14, 1e-11, 1e-6)
_NO_CURVATURE = 1e-60  # Stands in for a zero on the diagonal.
_FAR = 1e5
_RADIUS_TOLERANCE = 0.1
_MOST_SOLVES = 30


class Step(NamedTuple):
    vector: Array
    length: float
    """The norm of the vector times the scale."""
    gain: float
    """How far the model says that the loss falls."""


class QuadraticModel:
    """It works on the parameters times `scale`, so that their units do not matter."""

    def __init__(
        self, point: Array, gradient: Array, hessian: Array, scale: Array, box: Box
    ) -> None:
        """It overwrites `hessian`."""
        self._point, self._scale, self._box = point.astype(float), scale, box
        hessian /= scale
        hessian /= scale[:, None]
        self._movable, self._matrix = np.ones(len(point), bool), hessian
        self._hold(box.low == box.high)
        ridge = _least_ridge(self._matrix)
        if ridge is None and (blocked := box.blocks(point, gradient) & (gradient != 0)).any():
            # The negative curvature may be out of reach, behind the bounds that hold the point.
            self._hold(blocked)
            ridge = _least_ridge(self._matrix)
        self._gradient = (gradient / scale)[self._movable]
        self._low, self._high = (((side - self._point) * scale)[self._movable] for side in box)
        self.is_convex = ridge is not None
        self._is_definite = ridge == 0 and self._matrix.diagonal().all()
        self._diagonal = self._matrix.diagonal().copy()
        if ridge is None:
            lowest = float(np.linalg.eigvalsh(self._matrix)[0])
            rounding = 4 * len(self._matrix) * _EPSILON * float(np.linalg.norm(self._matrix))
            self._convex_diagonal = self._diagonal + max(-lowest, 0) * (1 + 1e-6) + rounding
        else:
            self._convex_diagonal = _with_ridge(self._diagonal, ridge)

    def _hold(self, held: Array) -> None:
        if not (kept := ~held[self._movable]).all():
            self._movable, self._matrix = self._movable & ~held, self._matrix[np.ix_(kept, kept)]

    @cached_property
    def whole(self) -> Step:
        """The step to the minimum in the box, once the Hessian has been made positive definite."""
        return self._as_step(self._undamped)

    @property
    def has_minimum(self) -> bool:
        """A singular Hessian has none if the gradient slopes along a direction that is flat."""
        is_near = self.whole.length <= _FAR * np.linalg.norm(self._gradient)
        return self.is_convex and bool(self._is_definite or is_near)

    @property
    def gain_left(self) -> float:
        """The gain of an ill-conditioned step can be far below 0, and that is no minimum."""
        return abs(self.whole.gain) if self.has_minimum else math.inf

    def within(self, radius: float) -> Step:
        """The best step of about this length or less."""
        if self.whole.length > (1 + _RADIUS_TOLERANCE) * radius:
            return self._as_step(self._damped_to(radius))
        if self.is_convex:
            return self.whole
        # The gradient has next to no part along the negative curvature, as on a saddle.
        spare = math.sqrt(max(radius - self.whole.length, 0) * (radius + self.whole.length))
        descent = spare * self._most_concave_direction()
        turns = (np.clip(self._undamped + d, self._low, self._high) for d in (descent, -descent))
        return max(self.whole, *map(self._as_step, turns), key=lambda step: step.gain)

    @cached_property
    def _undamped(self) -> Array:
        return self._damped(0)

    def _damped(self, damping: float) -> Array:
        np.fill_diagonal(self._matrix, self._convex_diagonal + damping)
        try:
            return minimize_in_box(self._matrix, self._gradient, self._low, self._high)
        except np.linalg.LinAlgError:  # Elimination can meet a zero pivot where Cholesky did not.
            np.fill_diagonal(self._matrix, self._matrix.diagonal() * (1 + _RIDGES[2]))
            return minimize_in_box(self._matrix, self._gradient, self._low, self._high)

    def _damped_to(self, radius: float) -> Array:
        """Finds the damping by secants on radius / length, which is almost linear in it."""
        too_little, too_much = 0.0, np.linalg.norm(self._gradient) / radius
        length = np.linalg.norm(self._undamped)
        last_damping, last_fit = 0.0, radius / length
        curvature = -(self._gradient @ self._undamped) / length**2
        damping = curvature * (1 / last_fit - 1)
        for _ in range(_MOST_SOLVES):
            if not too_little < damping < too_much:
                damping = math.sqrt(too_little) * math.sqrt(too_much) or too_much / 1000
            step = self._damped(damping)
            fit = radius / np.linalg.norm(step)
            if abs(fit - 1) <= _RADIUS_TOLERANCE:
                break
            too_little, too_much = (damping, too_much) if fit < 1 else (too_little, damping)
            slope = (fit - last_fit) / (damping - last_damping)
            last_damping, last_fit = damping, fit
            damping += (1 - fit) / slope if slope > 0 else math.inf
        return step * min(fit, 1) if fit < 1 - _RADIUS_TOLERANCE else step

    def _most_concave_direction(self) -> Array:
        """By inverse iteration, for which the barely positive definite matrix is ideal."""
        np.fill_diagonal(self._matrix, self._convex_diagonal)
        direction = np.cos(np.arange(len(self._matrix)))  # No symmetry makes this orthogonal to it.
        for _ in range(2):
            direction = np.linalg.solve(self._matrix, direction)
            direction /= np.linalg.norm(direction)
        return direction

    def _as_step(self, scaled: Array) -> Step:
        np.fill_diagonal(self._matrix, self._diagonal)
        gain = -float(scaled @ (self._gradient + self._matrix @ scaled / 2))
        vector = np.zeros(len(self._point))
        vector[self._movable] = scaled / self._scale[self._movable]
        # Undoing the scale rounds, and a blocked parameter must not stop short of its bound.
        for own, side in zip((self._low, self._high), self._box, strict=True):
            blocked = np.flatnonzero(self._movable)[scaled == own]
            vector[blocked] = side[blocked] - self._point[blocked]
        return Step(vector, float(np.linalg.norm(scaled)), gain)


def _with_ridge(diagonal: Array, ridge: float) -> Array:
    return np.where(diagonal == 0, _NO_CURVATURE, diagonal * (1 + ridge))


def _least_ridge(matrix: Array) -> float | None:
    """What makes the matrix positive definite, or None if it is clearly indefinite."""
    diagonal = matrix.diagonal().copy()

    def is_enough(ridge: float) -> bool:
        np.fill_diagonal(matrix, _with_ridge(diagonal, ridge))
        try:
            pivots = np.linalg.cholesky(matrix).diagonal() ** 2
        except np.linalg.LinAlgError:
            return False
        finally:
            np.fill_diagonal(matrix, diagonal)
        # A singular matrix can pass Cholesky on rounding alone.
        return bool((pivots > 4 * len(matrix) * _EPSILON * diagonal).all())

    return next(filter(is_enough, _RIDGES), None)
