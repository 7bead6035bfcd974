"""The lowest point of a convex quadratic within bounds, by active sets.

A face of the box is an array of sides: -1 for an entry held on its low bound, 1 for one held on its
high bound, and 0 for a free one. Each face tried costs one linear solve.

Júdice and Pires 1994, "A block principal pivoting algorithm for large-scale strictly monotone
linear complementarity problems". Nocedal and Wright 2006, "Numerical optimization", section 16.7.
"""

from typing import NamedTuple

import numpy as np

from gradwire.protocol.layout import Array

_PATIENCE = 8  # Exchanges in a row that may fail to lower the number of misplaced entries.
_FACES_PER_ENTRY = 10
_ROUNDING = 8 * np.finfo(float).eps


def minimize_in_box(matrix: Array, gradient: Array, low: Array, high: Array) -> Array:
    """The step s with the least g·s + s·M·s/2, among those with low <= s <= high.

    M is positive definite, and zero is in the box. A blocked entry equals its bound exactly.
    """
    problem = _Problem(matrix, *(np.asarray(each, float) for each in (gradient, low, high)))
    held_low = (problem.low == problem.high) | ((problem.low == 0) & (gradient > 0))
    held_high = (problem.high == 0) & (gradient < 0)
    sides = np.where(held_low, -1, held_high.astype(int))

    # Moving every misplaced entry at once takes few solves, but it can go round in a circle.
    fewest, patience = len(sides) + 1, _PATIENCE
    while patience:
        step = problem.lowest_on(sides)
        crossed, released = problem.crossed_by(step), problem.pulled_inwards(step, sides)
        if not (misplaced := int(np.count_nonzero(crossed | released))):
            return step
        fewest, patience = (misplaced, _PATIENCE) if misplaced < fewest else (fewest, patience - 1)
        sides = np.where(released, 0, sides + crossed)
    return _descend(problem, np.clip(step, problem.low, problem.high))


class _Problem(NamedTuple):
    matrix: Array
    gradient: Array
    low: Array
    high: Array

    def lowest_on(self, sides: Array) -> Array:
        """The minimum on a face, whose free entries may cross their bounds."""
        step = np.where(sides < 0, self.low, np.where(sides > 0, self.high, 0.0))
        free = np.flatnonzero(sides == 0)
        # With a unit diagonal, the choice of pivots does not depend on the parameters' units.
        scale = 1 / np.sqrt(self.matrix.diagonal()[free])
        block = self.matrix[np.ix_(free, free)]
        block *= scale
        block *= scale[:, None]
        step[free] = -scale * np.linalg.solve(block, scale * self.slopes_at(step)[free])
        return step

    def slopes_at(self, step: Array) -> Array:
        slopes: Array = self.gradient + self.matrix @ step
        return slopes

    def crossed_by(self, step: Array) -> Array:
        """The side on which each entry is outside the box, or 0."""
        crossed: Array = (step > self.high).astype(int) - (step < self.low)
        return crossed

    def pulled_inwards(self, step: Array, sides: Array) -> Array:
        """Marks the held entries whose slope leads into the box by more than its rounding."""
        pull = sides * self.slopes_at(step)
        pulled: Array = (pull > 0) & (self.low < self.high)
        terms = abs(self.gradient[pulled]) + abs(self.matrix[pulled]) @ abs(step)
        pulled[pulled] = pull[pulled] > _ROUNDING * terms
        return pulled


def _descend(problem: _Problem, step: Array) -> Array:
    """Goes only downhill from a step in the box, so that no face's minimum is met twice."""
    sides = np.where(step == problem.low, -1, (step == problem.high).astype(int))
    seen = set()
    for _ in range(_FACES_PER_ENTRY * (len(step) + 1)):
        target = problem.lowest_on(sides)
        if problem.crossed_by(target).any():
            step, sides = _slide(problem, step, sides, target - step)
            continue
        step = target
        released = problem.pulled_inwards(step, sides)
        if not released.any() or sides.tobytes() in seen:  # Only rounding can lead back to a face.
            break
        seen.add(sides.tobytes())
        sides = np.where(released, 0, sides)
    return step


def _slide(problem: _Problem, start: Array, sides: Array, direction: Array) -> tuple[Array, Array]:
    """Follows a direction to the first bound, and on along the bounds while that leads down."""
    ends = np.where(direction > 0, problem.high, problem.low)
    times = np.divide(ends - start, direction, np.full(len(start), np.inf), where=direction != 0)
    step, sides, direction = start.copy(), sides.copy(), direction.copy()
    slopes, bend = problem.slopes_at(step), problem.matrix @ direction
    now = 0.0
    for met, entry in enumerate(np.argsort(times)[: np.count_nonzero(times <= 1)]):
        time = times[entry] - now
        if met and time > 0 and (slopes + time * bend) @ direction >= 0:
            break
        step += time * direction
        slopes += time * bend
        step[entry], sides[entry], now = ends[entry], np.sign(direction[entry]), times[entry]
        bend -= direction[entry] * problem.matrix[entry]
        direction[entry] = 0
    return np.clip(step, problem.low, problem.high), sides
