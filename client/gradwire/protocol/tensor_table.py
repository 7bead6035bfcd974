"""Named tensors that lie in one buffer, and are handled together in place of one by one."""

from __future__ import annotations

from collections.abc import Container, ItemsView, Iterator, Mapping, ValuesView
from functools import cached_property
from itertools import compress, repeat
from operator import not_
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol.layout import Array, Indices, Shape

_SHORTEST_SLICED = 48  # Values. Shorter runs are faster to copy by index than as slices.


class Columns(NamedTuple):
    """A list for each fact about the tensors. They are shared, so nobody may change them."""

    names: list[str]
    dtypes: list[np.dtype[Any]]
    shapes: list[Shape]
    starts: list[int]
    """In bytes."""


class TensorTable(Mapping[str, Array]):
    """Views of `data` by name. None is made until one is asked for."""

    def __init__(self, columns: Columns, data: Array) -> None:
        self.columns, self._data = columns, data

    def __len__(self) -> int:
        return len(self.columns.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns.names)

    def __getitem__(self, name: str) -> Array:
        return self._views[name]

    def values(self) -> ValuesView[Array]:
        return self._views.values()

    def items(self) -> ItemsView[str, Array]:
        return self._views.items()

    def to_dict(self) -> dict[str, Array]:
        names, dtypes, shapes, starts = self.columns
        views: Iterator[Array] = map(np.ndarray, shapes, dtypes, repeat(self._data), starts)
        return dict(zip(names, views, strict=True))

    def has_prefix(self, prefix: str) -> bool:
        return any(map(str.startswith, self.columns.names, repeat(prefix)))

    def only(self, names: Container[str]) -> TensorTable:
        """The tensors whose names are among these."""
        is_kept = list(map(names.__contains__, self.columns.names))
        columns: list[Any] = [list(compress(column, is_kept)) for column in self.columns]
        return TensorTable(Columns(*columns), self._data)

    def partition(self, prefix: str) -> tuple[TensorTable, TensorTable]:
        """The tensors whose names start with `prefix`, named without it; and the others."""
        inside = list(map(str.startswith, self.columns.names, repeat(prefix)))
        start = inside.index(True) if (count := inside.count(True)) else 0
        found: list[Any]
        others: list[Any]
        if all(inside[start : start + count]):  # As usual, they are next to each other.
            found = [column[start : start + count] for column in self.columns]
            others = [column[:start] + column[start + count :] for column in self.columns]
        else:
            found = [list(compress(column, inside)) for column in self.columns]
            others = [list(compress(column, map(not_, inside))) for column in self.columns]
        found[0] = list(map(str.removeprefix, found[0], repeat(prefix)))
        return TensorTable(Columns(*found), self._data), TensorTable(Columns(*others), self._data)

    def copy_into(self, values: Array, starts: Indices, sizes: Indices) -> None:
        """Cast each tensor, which has its count of `sizes`, into `values` at its `starts`."""
        dtypes = self.columns.dtypes
        sources = np.array(self.columns.starts, np.int64)
        for dtype in (kinds := set(dtypes)):
            is_own = sizes > 0
            if len(kinds) > 1:
                is_own &= np.array([each == dtype for each in dtypes])
            firsts, shifts = np.divmod(sources, dtype.itemsize)
            # A file need not align its tensors.
            for shift in np.flatnonzero(np.bincount(shifts[is_own])).tolist():
                count = (len(self._data) - shift) // dtype.itemsize
                source = np.ndarray(count, dtype, self._data, shift)
                chosen = is_own & (shifts == shift)
                _copy_runs(source, firsts[chosen], values, starts[chosen], sizes[chosen])

    @cached_property
    def _views(self) -> dict[str, Array]:
        return self.to_dict()


def _copy_runs(
    source: Array, firsts: Indices, target: Array, starts: Indices, sizes: Indices
) -> None:
    """Copy `sizes` values from each of `firsts` in `source` to each of `starts` in `target`."""
    follows = (np.diff(firsts) == sizes[:-1]) & (np.diff(starts) == sizes[:-1])
    heads = np.flatnonzero(np.append(True, ~follows))
    firsts, starts, sizes = firsts[heads], starts[heads], np.add.reduceat(sizes, heads)
    if len(sizes) > 1 and (total := int(sizes.sum())) < _SHORTEST_SLICED * len(sizes):
        read = np.arange(total) + (firsts - np.cumsum(sizes) + sizes).repeat(sizes)
        target[read + (starts - firsts).repeat(sizes)] = source[read]
        return
    for first, start, size in zip(firsts.tolist(), starts.tolist(), sizes.tolist(), strict=True):
        target[start : start + size] = source[first : first + size]
