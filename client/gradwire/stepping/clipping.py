"""The gradient's norm, for a step in parts in a session that clips by norm.

The service cannot preview a part's deltas without the whole gradient's norm, so the client sends
it.
"""

import math
from typing import NamedTuple

import numpy as np

from gradwire.protocol.layout import Array
from gradwire.stepping.gathering import Gathered

_CHUNK = 1 << 13  # Small enough that BLAS starts no threads.


class NormClip(NamedTuple):
    """A session's `clip`, if it has a `norm`."""

    bound: float
    value_bound: float | None
    averaged: Array | None

    def norm(self, gradient: Gathered) -> float:
        """The norm after `clip.value`, summed in float64, and without averaged buffers."""
        selection = gradient.selection
        counted = np.ones(len(selection.layout), bool) if self.averaged is None else ~self.averaged
        edges = np.diff(counted[selection.tensors], prepend=False, append=False)
        spans = np.append(selection.starts, selection.size)[edges].reshape(-1, 2).tolist()
        total = 0.0
        with np.errstate(all="ignore"):
            for piece in (piece for span in spans for piece in gradient.span(*span)):
                for start in range(0, len(piece), _CHUNK):
                    chunk = piece[start : start + _CHUNK]
                    if self.value_bound is not None:
                        chunk = chunk.clip(-self.value_bound, self.value_bound)
                    chunk = chunk.astype(np.float64, copy=False)
                    total += chunk @ chunk
        return math.sqrt(total)
