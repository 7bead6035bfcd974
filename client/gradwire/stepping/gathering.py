"""Turns the caller's arrays into flat values of the session's dtype, with few copies."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire.protocol import buffers, media, packing
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Layout, Packed, Rows, Selection
from gradwire.trees import to_array

_SMALLEST_UNCOPIED = 1 << 15  # Bytes. Smaller tensors are faster to join than to send singly.


@dataclass(slots=True)
class Gathered:
    """A selection's packed values, in flat pieces that may be the caller's own memory."""

    selection: Selection
    pieces: list[Array]
    starts: Sequence[int] = (0,)
    skip: str = ""

    def span(self, start: int, stop: int) -> list[Array]:
        """The pieces that hold the packed values from `start` to `stop`."""
        if stop - start == self.selection.size:
            return self.pieces
        places = range(bisect_right(self.starts, start) - 1, bisect_right(self.starts, stop - 1))
        return [
            self.pieces[place][max(start - self.starts[place], 0) : stop - self.starts[place]]
            for place in places
        ]

    def packed(self) -> Packed:
        whole = self.pieces[0] if len(self.pieces) == 1 else np.concatenate(self.pieces)
        return Packed(self.selection, whole)

    def detach(self) -> None:
        """Copy the values, because the caller's memory is about to change."""
        self.pieces, self.starts = [np.concatenate(self.pieces)], (0,)

    def same_as(self, other: Gathered) -> bool:
        return self.selection.same_as(other.selection) and np.array_equal(
            self.packed().values, other.packed().values, equal_nan=True
        )


class Gatherer:
    """Checks gradients against a layout, and makes a `Gathered` of each. It never changes them."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._dtypes = [layout.dtype] * len(layout)
        self._whole = self._partial = _GatherPlan(layout.everything)

    def gather(self, leaves: Sequence[Any]) -> Gathered:
        """`leaves` has an array, rows or None for each tensor of the layout."""
        layout = self._layout
        dtypes = [leaf.dtype for leaf in leaves if type(leaf) is np.ndarray]
        if dtypes == self._dtypes and [leaf.shape for leaf in leaves] == layout.shapes:
            return self._whole.gather(leaves)
        places = [place for place, leaf in enumerate(leaves) if leaf is not None]
        tensors = [self._checked(place, leaves[place]) for place in places]
        if not tensors or Rows in map(type, tensors):
            named = {layout.names[p]: tensor for p, tensor in zip(places, tensors, strict=True)}
            selection, values = packing.pack(layout, named)
            return Gathered(selection, [values])
        if places != self._partial.places:
            self._partial = _GatherPlan(Selection(layout, np.array(places, np.int64)))
        with np.errstate(over="ignore", invalid="ignore"):  # The service reports overflow.
            return self._partial.gather(tensors)

    def _checked(self, place: int, leaf: Any) -> Array | Rows:
        name, shape = self._layout.names[place], self._layout.shapes[place]
        if type(leaf) is not np.ndarray:
            if isinstance(leaf, Mapping):
                if leaf.keys() != set(Rows._fields):
                    raise Invalid(f"{quoted(name)} must be an array, or `indices` and `values`.")
                leaf = Rows(**leaf)
            if isinstance(leaf, Rows):
                return Rows(to_array(name, leaf.indices), to_array(name, leaf.values))
        array = to_array(name, leaf)
        if array.shape != shape or array.dtype.kind != "f":
            packing.check_shape(name, array, shape)
        return array


class _GatherPlan:
    """Cuts a selection into pieces: each large tensor, and each run of small ones."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._skip = media.to_skip(selection)
        self._dtype = selection.layout.dtype
        self.places: list[int] = selection.tensors.tolist()
        large = np.flatnonzero(selection.sizes * self._dtype.itemsize >= _SMALLEST_UNCOPIED)
        cuts = np.unique([0, *large, *(large + 1), len(self.places)])
        bounds = np.append(selection.starts, selection.size)[cuts].tolist()
        self._starts = bounds[:-1]
        self._runs = [
            (slice(*cuts[run : run + 2].tolist()), slice(*bounds[run : run + 2]))
            for run in range(len(cuts) - 1)
        ]

    def gather(self, arrays: Sequence[Any]) -> Gathered:
        scratch, pieces = None, []
        for tensors, values in self._runs:
            run = arrays[tensors]
            first, is_alone = run[0], len(run) == 1
            if is_alone and first.dtype == self._dtype and first.flags.c_contiguous:
                pieces.append(first.reshape(-1))
                continue
            if scratch is None:
                scratch = buffers.empty(self._selection.size, self._dtype)
            piece = scratch[values]
            if is_alone:
                piece.reshape(first.shape)[...] = first
            else:
                np.concatenate(run, axis=None, out=piece, casting="unsafe")
            pieces.append(piece)
        return Gathered(self._selection, pieces, self._starts, self._skip)
