"""The curvature that past steps have shown, and the direction that follows from it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.box import Box


class Pair(NamedTuple):
    """A step and the change in the gradient along it, scaled so that their dot product is 1."""

    step: Array
    change: Array


def pair_of(step: Array, change: Array) -> Pair | None:
    bend = float(step @ change)
    if not 0 < bend < math.inf:
        return None
    pair = Pair(step / math.sqrt(bend), change / math.sqrt(bend))
    return pair if all(np.isfinite(each @ each) for each in pair) else None


def direction(pairs: Sequence[Pair], point: Array, gradient: Array, box: Box) -> Array:
    """The two-loop recursion, over the parameters that no bound blocks."""
    free = ~box.blocks(point, gradient)
    result: Array = -gradient * free
    terms = []
    for step, change in reversed(pairs):
        change = change * free
        if (bend := step @ change) > 0.01:
            share = step @ result / bend
            result -= share * change
            terms.append((step, change, bend, share))
    if terms:
        _, change, bend, _ = terms[0]
        result *= bend / (change @ change)
    for step, change, bend, share in reversed(terms):
        result += (share - change @ result / bend) * step
    result *= free & ~box.blocks(point, -result)
    return result
