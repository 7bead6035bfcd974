"""A slice's share of a `BlockCodec`'s body: the whole body's bytes for the blocks that it touches.

A cut between slices can fall inside a block. That block is then a seam, which both slices carry.
"""

import numpy as np

from gradwire.protocol.codecs._base import BLOCK, BlockCodec
from gradwire.protocol.codecs._blocks import Blocks, MixedBlocks
from gradwire.protocol.layout import Array, Selection
from gradwire.protocol.slices import Slice


def in_blocks(start: int, stop: int, size: int) -> tuple[int, int]:
    """A span of `size` packed values, grown to whole blocks unless it is empty."""
    if start == stop:
        return 0, 0
    return start - start % BLOCK, min(stop + -stop % BLOCK, size)


class SliceBlocks:
    def __init__(
        self, codec: BlockCodec, layout: Slice, selection: Selection, exact: Array | None
    ) -> None:
        whole, exact = layout.widened(selection), layout.widened_mask(exact)
        self._whole = Blocks(codec) if exact is None else MixedBlocks(codec, whole, exact)
        start, stop = layout.span_in(whole)
        self._first, self._last = in_blocks(start, stop, whole.size)
        self._size = selection.size
        self.seams = (start - self._first, self._last - stop) if self._size else (0, 0)
        """How many values of other slices its first block has, and how many its last."""

    def offset(self, position: int) -> int:
        end = self._last if position == self._size else self._first + position
        return self._whole.offset(end) - self._whole.offset(self._first)

    def decode(self, coded: Array, values: Array, start: int) -> None:
        if not any(self.seams):
            return self._whole.decode(coded, values, self._first + start)
        padded = np.empty(self._last - self._first, values.dtype)
        self._whole.decode(coded, padded, self._first)
        values[:] = padded[self._own]
        return None

    def encode_with_feedback(
        self,
        values: Array,
        coded: Array,
        start: int,
        error: Array | None,
        new_error: Array,
        rounded: Array,
    ) -> None:
        assert not any(self.seams), "a seam needs the values of both its slices"
        first = self._first + start
        self._whole.encode_with_feedback(values, coded, first, error, new_error, rounded)

    def encode_between(
        self,
        neighbours: Array,
        values: Array,
        coded: Array,
        error: Array | None,
        new_error: Array,
        rounded: Array,
    ) -> None:
        """All of the slice. `neighbours` has the seams' other values, with their error added."""
        before, after = np.split(neighbours, self.seams[:1])
        padded = np.concatenate([before, values, after])
        if error is not None:
            error = np.concatenate([np.full_like(before, -0.0), error, np.full_like(after, -0.0)])
        padded_error = np.empty_like(padded)
        self._whole.encode_with_feedback(padded, coded, self._first, error, padded_error, padded)
        new_error[:], rounded[:] = padded_error[self._own], padded[self._own]

    @property
    def _own(self) -> slice:
        return slice(self.seams[0], self.seams[0] + self._size)
