"""The curvature that past steps have shown, as BFGS updates of a diagonal matrix.

Nocedal and Wright 2006, "Numerical optimization", sections 6.1 and 7.2.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.solvers.chord import Chord

_MOST_CORRECTION = 2.0
_LEAST_FREE_BEND = 0.5
"""A pair is left out if most of its curvature came from parameters that are now held."""


class Pair(NamedTuple):
    """A step and the change in the gradient along it, scaled so that their dot product is 1."""

    step: Array
    change: Array


def dot(first: Array, second: Array) -> float:
    """In float64, where products of float32 cannot overflow, and without a converted copy."""
    if first.dtype == second.dtype == np.float64:
        return float(first @ second)
    return float(np.einsum("i,i", first, second, dtype=np.float64))


def pair_of(step: Array, change: Array, chord: Chord, noise: float) -> Pair | None:
    """What a step teaches, or None if it shows no curvature.

    The two gradients give the mean curvature along the step. With the two losses they define a
    cubic, which gives the curvature at the step's end, where the next step begins. A negative
    curvature is taken by its size, since the model must stay convex.
    """
    if not (bend := dot(step, change)):
        return None
    correction = 1.0
    if bend > 0 and abs(chord.mismatch) > 10 * noise:
        correction = min(max(1 - 6 * chord.mismatch / bend, 1 / _MOST_CORRECTION), _MOST_CORRECTION)
    size = math.sqrt(abs(bend) * correction)
    pair = Pair(step / size, change * (math.copysign(correction, bend) / size))
    return pair if all(0 < dot(each, each) < math.inf for each in pair) else None


def solve(pairs: Sequence[Pair], diagonal: Array, slopes: Array, free: Array | None) -> Array:
    """The model's inverse times `slopes`, by the two-loop recursion.

    If only some parameters are `free`, the model is of those alone, and the rest get zeros.
    """
    result = slopes.astype(np.float64)
    scratch = np.empty_like(result)
    terms = []
    for step, change in reversed(pairs):
        if free is not None:
            result *= free
        bend = 1.0 if free is None else dot(step, np.multiply(change, free, out=scratch))
        if bend > _LEAST_FREE_BEND:
            share = dot(step, result) / bend
            result -= np.multiply(change, share, out=scratch, dtype=np.float64)
            terms.append((step, change, bend, share))
    result /= diagonal
    for step, change, bend, share in reversed(terms):
        if free is not None:
            result *= free
        result += np.multiply(
            step, share - dot(change, result) / bend, out=scratch, dtype=np.float64
        )
    return result if free is None else result * free


def matrix(pairs: Sequence[Pair], diagonal: Array) -> Array:
    """The whole model. Its square root is updated, so that rounding cannot make it indefinite."""
    root = np.diag(np.sqrt(diagonal))
    for step, change in pairs:
        image = root @ step
        image /= np.sqrt(image @ image)
        root += image[:, None] * (change - image @ root)
    square: Array = root.T @ root
    square[np.diag_indices_from(square)] *= 1 + 4 * np.finfo(float).eps
    return square
