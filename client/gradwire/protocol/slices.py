"""A sharded session's slices: stretches of its flat layout, each with a layout of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradwire.protocol.layout import Array, Indices, Layout, Selection, Shape

_FURTHER_PIECE = "__indices__.{}.{}"  # No caller's tensor may have a name that starts so.


class Piece(NamedTuple):
    """What one slice has of a tensor: all, none, some of its rows, or a part of one row."""

    tensor: int
    first: int
    """The place of its first value among the tensor's."""
    first_row: int
    shape: Shape


class Slice(Layout):
    """The values of `whole` from `start` to `stop`, in the same order. Its tensors are pieces.

    Every tensor has at least one piece, which is empty if the tensor lies elsewhere. So each slice
    knows which tensors a gradient has and which of them are sparse, as the whole session would.
    """

    def __init__(self, whole: Layout, start: int, stop: int) -> None:
        self.whole, self.start, self.stop = whole, start, stop
        self.pieces: list[Piece] = []
        shapes: dict[str, Shape] = {}
        tensors = zip(whole.names, whole.shapes, whole.offsets.tolist(), strict=True)
        for tensor, (name, shape, offset) in enumerate(tensors):
            for place, piece in enumerate(_pieces(tensor, shape, start - offset, stop - offset)):
                self.pieces.append(piece)
                shapes[_FURTHER_PIECE.format(place, name) if place else name] = piece.shape
        super().__init__(shapes, whole.dtype)
        self.tensor_of: Indices = np.array([piece.tensor for piece in self.pieces], np.int64)

    def name_of(self, tensor: int) -> str:
        return self.whole.names[self.pieces[tensor].tensor]

    def pieces_of(self, tensor: int) -> range:
        return range(*self.tensor_of.searchsorted([tensor, tensor + 1]).tolist())

    def narrowed(self, selection: Selection) -> Selection:
        """The pieces of what a selection of the whole layout covers."""
        if selection.is_everything:
            return self.everything
        rows = {}
        for tensor, indices in selection.rows.items():
            for place in self.pieces_of(tensor):
                _, _, first, shape = self.pieces[place]
                rows[place] = (
                    indices[slice(*indices.searchsorted([first, first + shape[0]]))] - first
                )
        return Selection(self, np.flatnonzero(np.isin(self.tensor_of, selection.tensors)), rows)

    def widened(self, selection: Selection) -> Selection:
        """The whole tensors that a selection of pieces is from."""
        if len(selection.tensors) == len(self):
            return self.whole.everything
        return Selection(self.whole, np.unique(self.tensor_of[selection.tensors]))

    def whole_rows(self, selection: Selection) -> dict[int, Indices]:
        """The sparse rows of a selection of pieces, as the whole tensors count them."""
        found: dict[int, Indices] = {}
        for place, rows in sorted(selection.rows.items()):
            tensor, _, first, _ = self.pieces[place]
            found[tensor] = np.concatenate([found.get(tensor, rows[:0]), rows + first])
        return found

    def narrowed_mask(self, marked: Array | None) -> Array | None:
        return None if marked is None else marked[self.tensor_of]

    def widened_mask(self, marked: Array | None) -> Array | None:
        firsts = self.tensor_of.searchsorted(np.arange(len(self.whole)))
        return None if marked is None else marked[firsts]

    def span_in(self, selection: Selection) -> tuple[int, int]:
        """Where this slice's values lie among those of a selection of the whole layout."""
        start, stop = selection.count_before(np.array([self.start, self.stop])).tolist()
        return start, stop


def _pieces(tensor: int, shape: Shape, start: int, stop: int) -> Iterator[Piece]:
    """For the values from `start` to `stop`, as the tensor counts them."""
    size, width = math.prod(shape), math.prod(shape[1:])
    start, stop = max(start, 0), min(stop, size)
    if not size or (start, stop) == (0, size):
        yield Piece(tensor, 0, 0, shape)
        return
    if start >= stop:
        yield Piece(tensor, 0, 0, (0,) * max(1, len(shape)))
    while start < stop:
        row, column = divmod(start, width)
        rows = 0 if column else (stop - start) // width
        own = (rows, width) if rows else (1, min(width - column, stop - start))
        yield Piece(tensor, start, row, own)
        start += math.prod(own)
