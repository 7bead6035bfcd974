"""Means down the columns of a matrix that has a row for each gradient."""

from collections.abc import Iterator

import numpy as np

from gradwire.protocol.layout import Array

_SLAB = 1 << 16  # So many values of the matrix stay in cache while they are worked on.


def slabs(matrix: Array) -> Iterator[slice]:
    """Stretches of its columns, each small enough to stay in cache."""
    width = max(1, _SLAB // len(matrix))
    return (slice(start, start + width) for start in range(0, matrix.shape[1], width))


def mean(matrix: Array) -> Array:
    """In float64, and finite even where the sum is not."""
    means: Array = matrix.mean(axis=0, dtype=float)
    if not (is_finite := np.isfinite(means)).all():
        halves = (matrix[:, ~is_finite] / (2 * len(matrix))).sum(axis=0)
        limit = np.finfo(float).max / 2  # Rounding can take a sum just past it.
        means[~is_finite] = 2 * halves.clip(-limit, limit)
    return means


def trimmed_mean(matrix: Array, cut: int) -> Array:
    """Each column's mean, without its `cut` largest and `cut` smallest values."""
    means = np.empty(matrix.shape[1], matrix.dtype)
    for slab in slabs(matrix):
        columns = matrix[:, slab].T.copy()  # NumPy sorts contiguous values with SIMD.
        columns.sort()
        means[slab] = mean(columns.T[cut : len(matrix) - cut].copy())
    return means


def median(matrix: Array) -> Array:
    return trimmed_mean(matrix, (len(matrix) - 1) // 2)
