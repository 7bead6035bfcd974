"""The diagonal matrix that the BFGS updates start from: a curvature for each parameter.

A parameter's own curvature is the size of its changes in gradient over the size of its steps. That
undoes any choice of units, but it misleads where parameters are strongly coupled. So three rivals
are kept, and the one that has best foretold the latest pairs is used.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.solvers.curvature import Pair, dot

_FADING = 0.9
_HANDICAP = 3.0
"""A diagonal that keeps changing spoils a short memory, so it must be clearly better than none."""


@dataclass
class Scaling:
    """How badly each rival has foretold the pairs. Older misfits count for less."""

    uniform_misfit: float = 0.0
    halfway_misfit: float = 0.0
    """That of the square roots of the parameters' own curvatures."""
    own_misfit: float = 0.0

    def refit(self, pairs: Sequence[Pair], free: Array) -> Array:
        """Judges the rivals by the newest pair, and gives the diagonal of the best."""
        *older, newest = pairs
        steps, changes = np.zeros(len(free)), np.zeros(len(free))
        _add_squares(older, steps, changes)
        if older:
            self._judge(_halfway(steps, changes), newest, free)
        _add_squares([newest], steps, changes)
        coverage = min(len(pairs) / len(free), 1)
        misfits = np.array([self.uniform_misfit, self.halfway_misfit, self.own_misfit])
        power = int(np.argmin(misfits + _HANDICAP * (1 - coverage) * np.arange(3)))
        shape: Array = _halfway(steps, changes) ** power if power else np.ones(len(free))
        of_step, of_change = _sizes(shape, newest, free)
        if not (of_step and of_change):  # Only parameters that are now blocked took part.
            of_step, of_change = _sizes(shape, newest, np.ones_like(free))
        # `of_change` is the usual, cautious factor, and 1 / `of_step` a bold one. Once the pairs
        # span the space, they correct what is too bold, and the geometric mean does best.
        shape *= of_change / np.power(of_step * of_change, coverage / 2)
        return shape

    def _judge(self, halfway: Array, pair: Pair, free: Array) -> None:
        sizes = [math.prod(_sizes(halfway**power, pair, free)) for power in range(3)]
        if all(0 < size < math.inf for size in sizes):
            uniform, half, own = map(math.log, sizes)
            self.uniform_misfit = _FADING * self.uniform_misfit + uniform
            self.halfway_misfit = _FADING * self.halfway_misfit + half
            self.own_misfit = _FADING * self.own_misfit + own


def _add_squares(pairs: Sequence[Pair], steps: Array, changes: Array) -> None:
    scratch = np.empty_like(steps)
    for step, change in pairs:
        steps += np.square(step, out=scratch, dtype=np.float64)
        changes += np.square(change, out=scratch, dtype=np.float64)


def _halfway(steps: Array, changes: Array) -> Array:
    """The root of each own curvature. A parameter that has shown none gets a typical one."""
    roots: Array = np.sqrt(np.sqrt(changes / steps))
    is_known = (roots > 0) & (roots < np.inf)
    if not is_known.all():
        roots[~is_known] = np.exp(np.log(roots[is_known]).mean()) if is_known.any() else 1
    return roots


def _sizes(shape: Array, pair: Pair, free: Array) -> tuple[float, float]:
    """s·D·s and y·D⁻¹·y. Their product is least if y is a multiple of D s."""
    step, change = pair
    return dot(step * shape * free, step), dot(change / shape * free, change)
