"""Means down the columns of a matrix that has a row for each gradient."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from gradwire.protocol.layout import Array

_MOST_ROWS_FOR_A_NETWORK = 32  # With more, its passes take longer than NumPy's sort.


def mean(matrix: Array) -> Array:
    """In float64, and finite even where the sum is not."""
    means: Array = matrix.mean(axis=0, dtype=float)
    if not (is_finite := np.isfinite(means)).all():
        halves = (matrix[:, ~is_finite] / (2 * len(matrix))).sum(axis=0)
        limit = np.finfo(float).max / 2  # Rounding can take a sum just past it.
        means[~is_finite] = 2 * halves.clip(-limit, limit)
    return means


def trimmed_mean(matrix: Array, cut: int) -> Array:
    """Each column's mean, without its `cut` largest and smallest. It overwrites the matrix."""
    kept = slice(cut, len(matrix) - cut)
    if len(matrix) <= _MOST_ROWS_FOR_A_NETWORK:
        return mean(np.array(_sorted_by_network(matrix)[kept]))
    columns = matrix.T.copy()  # NumPy sorts contiguous values with SIMD.
    columns.sort()
    return mean(columns.T[kept].copy())


def median(matrix: Array) -> Array:
    """It overwrites the matrix."""
    return trimmed_mean(matrix, (len(matrix) - 1) // 2)


def _sorted_by_network(matrix: Array) -> list[Array]:
    """A fixed series of comparisons sorts any column, so each can be made on two whole rows."""
    rows, spare = list(matrix), np.empty_like(matrix[0])
    for low, high in _network(len(rows)):
        np.minimum(rows[low], rows[high], out=spare)
        np.maximum(rows[low], rows[high], out=rows[high])
        rows[low], spare = spare, rows[low]
    return rows


@cache
def _network(count: int) -> list[tuple[int, int]]:
    """Batcher's odd-even merge sort. Places past `count` stand for infinity, and never move."""
    places = range(1 << (count - 1).bit_length())
    return [(low, high) for low, high in _sorting(places) if high < count]


def _sorting(places: range) -> Iterator[tuple[int, int]]:
    if half := len(places) // 2:
        yield from _sorting(places[:half])
        yield from _sorting(places[half:])
        yield from _merging(places)


def _merging(places: range) -> Iterator[tuple[int, int]]:
    """The comparisons that merge two sorted halves."""
    if len(places) == 2:
        yield places[0], places[1]
    else:
        yield from _merging(places[::2])
        yield from _merging(places[1::2])
        yield from zip(places[1:-1:2], places[2::2], strict=True)
