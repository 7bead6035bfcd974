"""Repairs a rough Hessian with the changes that the caller's gradients have shown.

A Hessian that is a constant times the true one, as JᵀJ is for Σr², gets a factor. Any other error
gets BFGS updates. An exact Hessian explains every change, and is left as it is.

Nocedal and Wright 2006, "Numerical optimization", section 6.1.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from gradwire.protocol.layout import Array

MOST_SECANTS = 8
_MATCH = 0.1
_DRIFT = 3  # An error is put down to the Hessian's own change, up to this many times that.
_FAR_OFF = 1e-3
_LEAST_COSINE = 1e-8


class Repair(NamedTuple):
    factor: float
    secants: Array
    """Pairs of a step and the gradient's change along it, oldest first: k by 2 by n."""

    def applied_to(self, hessian: Array) -> Array:
        """A new matrix."""
        repaired = self.factor * hessian
        for step, change in self.secants:
            # BFGS takes out the matrix's own curvature along the step, and puts in the true one.
            if (curvature := step @ (expected := repaired @ step)) > 0:
                repaired -= np.outer(expected / curvature, expected)
            repaired += np.outer(change / (step @ change), change)
        return repaired

    def after(self, step: Array, change: Array, expected: Array, scale: Array) -> "Repair":
        """Learns from a step. `expected` has a row for each end: its Hessian times the step."""
        seen, ends, length = change / scale, expected / scale, norm(step * scale)
        middle = ends.mean(axis=0)
        factor = float(seen @ middle / (middle @ middle))
        error = norm(seen - factor * ends, axis=1).max() / norm(seen)
        if 0 < factor < math.inf and error < _MATCH * _leeway(factor / self.factor):
            return Repair(1.0 if abs(factor - 1) < _MATCH else factor, self.secants[1:])
        if 0 < (size := float(norm(seen) / norm(ends, axis=1).min())) < _FAR_OFF * self.factor:
            return Repair(size, self.secants)  # Steps this short would never show a better fit.
        # An error that is small beside the diagonal is kept: Gauss-Newton is the better for it.
        tolerated = max(_MATCH * length, _DRIFT * norm(ends[1] - ends[0]))
        if norm(seen / self.factor - middle) <= tolerated:
            return Repair(self.factor, self.secants[1:])
        if not _LEAST_COSINE * length * norm(seen) < step @ change < math.inf:
            return self
        return Repair(self.factor, np.concatenate([self.secants, [[step, change]]])[-MOST_SECANTS:])


def _leeway(ratio: float) -> float:
    """A factor that is far from the one in use is worth having even if it fits less well."""
    return min(max(ratio, 1 / ratio), 8) if ratio else 1
