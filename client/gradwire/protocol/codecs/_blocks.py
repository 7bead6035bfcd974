"""The body of a `BlockCodec`: blocks end to end, of which some may be plain values."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradwire.protocol.codecs._base import BLOCK, BlockCodec
from gradwire.protocol.layout import Array, Selection

_WINDOW = 1024 * BLOCK  # Values handled at a time among plain blocks. It bounds the scratch space.


class Blocks:
    """Every block is coded."""

    def __init__(self, codec: BlockCodec) -> None:
        self._codec = codec

    def offset(self, position: int) -> int:
        return self._codec.nbytes(position)

    def decode(self, coded: Array, values: Array, _start: int) -> None:
        self._codec.decode(coded, values)

    def encode_with_feedback(
        self,
        values: Array,
        coded: Array,
        _start: int,
        error: Array | None,
        new_error: Array,
        rounded: Array,
    ) -> None:
        self._codec.encode_with_feedback(
            values, coded, error=error, new_error=new_error, rounded=rounded
        )


class _Run(NamedTuple):
    """Neighbouring blocks of one kind, and where they lie in the arrays of one call."""

    is_plain: bool
    values: slice
    coded: slice
    scratch: slice
    """Among the bytes that the window would take if all its blocks were coded."""


class MixedBlocks:
    """Each block that touches an exact tensor is plain values, and the others are coded.

    A model may have hundreds of runs of plain blocks, and a call of the codec for each gap would
    cost more than the coding. So the codec does a whole window at once, in scratch space, and the
    runs are only copied.
    """

    def __init__(self, codec: BlockCodec, selection: Selection, exact: Array) -> None:
        self._codec = codec
        self._dtype = selection.layout.dtype
        # Runs alternate, starting with a coded one that may be empty. So the odd ones are plain.
        self._edges: list[int] = [0, *_plain_edges(selection, exact).tolist(), selection.size]
        self._offsets = [0]
        for run, stop in enumerate(self._edges[1:-1]):
            self._offsets.append(self._offset_in(run, stop))

    def offset(self, position: int) -> int:
        return self._offset_in(self._run_at(position), position)

    def decode(self, coded: Array, values: Array, start: int) -> None:
        for window, runs in self._windows(start, len(values)):
            if len(runs) == 1 and not runs[0].is_plain:
                self._codec.decode(coded[runs[0].coded], values[window])
                continue
            scratch = np.zeros(runs[-1].scratch.stop, np.uint8)
            for run in runs:
                if not run.is_plain:
                    scratch[run.scratch] = coded[run.coded]
            self._codec.decode(scratch, values[window])
            for run in runs:
                if run.is_plain:
                    values[run.values] = coded[run.coded].view(self._dtype)

    def encode_with_feedback(
        self,
        values: Array,
        coded: Array,
        start: int,
        error: Array | None,
        new_error: Array,
        rounded: Array,
    ) -> None:
        for window, runs in self._windows(start, len(values)):
            plain = [
                (run.values, coded[run.coded].view(self._dtype)) for run in runs if run.is_plain
            ]
            # Plain values go first, since the codec overwrites `values` if that is `rounded`.
            with np.errstate(all="ignore"):
                for span, sent in plain:
                    np.add(values[span], 0 if error is None else error[span], out=sent)
            scratch = np.empty(runs[-1].scratch.stop, np.uint8) if plain else coded[runs[0].coded]
            self._codec.encode_with_feedback(
                values[window],
                scratch,
                error=None if error is None else error[window],
                new_error=new_error[window],
                rounded=rounded[window],
            )
            for run in runs:
                if plain and not run.is_plain:
                    coded[run.coded] = scratch[run.scratch]
            for span, sent in plain:
                rounded[span] = sent
                new_error[span] = 0

    def _run_at(self, position: int) -> int:
        return bisect_right(self._edges, position, hi=len(self._edges) - 1) - 1

    def _offset_in(self, run: int, position: int) -> int:
        size = position - self._edges[run]
        nbytes = size * self._dtype.itemsize if run % 2 else self._codec.nbytes(size)
        return self._offsets[run] + nbytes

    def _windows(self, start: int, size: int) -> Iterator[tuple[slice, list[_Run]]]:
        """Each window's place among the values of a span, with its runs."""
        edges, nbytes, base = self._edges, self._codec.nbytes, self.offset(start)
        for first in range(start, start + size, _WINDOW):
            last = min(first + _WINDOW, start + size)
            runs = []
            low, offset, scratch = first, self.offset(first) - base, 0
            for run in range(self._run_at(first), bisect_left(edges, last)):
                high = min(edges[run + 1], last)
                end, scratch_end = self._offset_in(run, high) - base, nbytes(high - first)
                values = slice(low - start, high - start)
                runs.append(
                    _Run(run % 2 == 1, values, slice(offset, end), slice(scratch, scratch_end))
                )
                low, offset, scratch = high, end, scratch_end
            yield slice(first - start, last - start), runs


def _plain_edges(selection: Selection, exact: Array) -> Array:
    """The start and the stop of each run of plain blocks, in order, as packed positions."""
    chosen = exact[selection.tensors] & (selection.sizes > 0)
    starts = selection.starts[chosen]
    stops = np.minimum(-(-(starts + selection.sizes[chosen]) // BLOCK) * BLOCK, selection.size)
    edges = np.column_stack([starts // BLOCK * BLOCK, stops])
    is_kept = np.ones(edges.shape, bool)
    is_kept[1:, 0] = is_kept[:-1, 1] = edges[1:, 0] > edges[:-1, 1]  # Runs that meet are one.
    kept: Array = edges[is_kept]
    return kept
