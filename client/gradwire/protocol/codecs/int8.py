"""Blocks of a float32 scale and 256 signed bytes. A value is its byte times its block's scale."""

import numpy as np

from gradwire.protocol.codecs._base import BlockCodec
from gradwire.protocol.layout import Array

_WIDTH = 256  # Values that share a scale. It must divide BLOCK.
_RECORD = np.dtype([("scale", "<f4", (1,)), ("levels", "i1", (_WIDTH,))])
_SMALLEST_SCALE = np.finfo(np.float32).smallest_normal


class Int8(BlockCodec):
    """A block's largest magnitude becomes 127. The last block is padded with zeros."""

    name = "int8"

    def nbytes(self, size: int) -> int:
        return -(-size // _WIDTH) * _RECORD.itemsize

    def encode_chunk(self, values: Array, coded: Array) -> None:
        flat = values.astype(np.float32, copy=False)
        if padding := -len(values) % _WIDTH:
            flat = np.append(flat, np.zeros(padding, np.float32))
        blocks, grid = coded.view(_RECORD), flat.reshape(-1, _WIDTH)
        # The maximum is faster over integers. Magnitudes keep their order, and NaN is the largest.
        scratch = np.abs(grid)
        peaks = scratch.view(np.int32).max(axis=1, keepdims=True).view(np.float32)
        blocks["scale"] = scales = np.maximum(peaks / 127, _SMALLEST_SCALE)
        blocks["levels"] = np.rint(np.multiply(grid, 1 / scales, out=scratch), out=scratch)

    def decode_chunk(self, coded: Array, values: Array) -> None:
        blocks = coded.view(_RECORD)
        in_place = values.dtype == np.float32 and not len(values) % _WIDTH
        shape = len(blocks), _WIDTH
        grid = values.reshape(shape) if in_place else np.empty(shape, np.float32)
        grid[...] = blocks["levels"]
        with np.errstate(all="ignore"):
            grid *= blocks["scale"]
        if not in_place:
            values[:] = grid.reshape(-1)[: len(values)]


CODEC = Int8()
