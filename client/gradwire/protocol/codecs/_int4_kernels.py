"""The loops of `int4`, for numba. This file is imported when they are first needed.

Each reads and writes the caller's arrays once, a tile at a time. The tile is worked on in scratch
arrays, because a loop between two arrays that may be the same one is not vectorised. Indices are
unsigned for the same reason: numba would check a signed one for wrapping around.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol.codecs._compiling import compiled, vector
from gradwire.protocol.layout import Array

_index: Any = np.uint64
_WIDTH, _HALF, _RECORD, _HEAD = _index(64), _index(32), _index(34), _index(2)
_BLOCKS = _index(8)
_TILE = 512

_INFINITY = 0x7F800000  # These are the bits of float32 values.
_NAN = 0x7FC00000
_SMALLEST_NORMAL = 0x00800000

# Adding this rounds a small float to a whole number, ties to even, and leaves that number's two's
# complement in the lowest bits of the sum.
_ROUNDER = np.float32(1.5 * 2**23)


def encode(values: Array, error: Array, coded: Array, new_error: Array, rounded: Array) -> None:
    """`error` is as long as `values`, or is one value for all of them."""
    is_error_shared = len(error) < len(values)
    shared_error = np.full(_TILE, error[0] if is_error_shared else 0, error.dtype)
    errors = shared_error if is_error_shared else error
    totals = np.empty(_TILE, values.dtype)
    tile = np.empty(_TILE, np.float32)
    bits = tile.view(np.int32)
    scales = np.empty(_BLOCKS, np.float32)
    scale_bits = scales.view(np.int32)
    inverses = np.empty(_BLOCKS, np.float32)
    for first in range(0, len(values), _TILE):
        start, count = _index(first), _index(min(_TILE, len(values) - first))
        error_start = _index(0 if is_error_shared else first)
        for i in range(count):
            total = values[start + i] + errors[error_start + i]
            totals[i] = total
            tile[i] = total
        for i in range(count, _index(_TILE)):
            tile[i] = 0

        # As integers, magnitudes keep their order, and NaN is the largest.
        for block in range(_BLOCKS):
            peak: Any = np.int32(0)
            for i in range(_WIDTH):
                peak = max(peak, np.int32(bits[block * _WIDTH + i] & 0x7FFFFFFF))
            scale_bits[block] = peak
        for block in range(_BLOCKS):
            seventh = np.float32(scales[block] / np.float32(7)).view(np.int32)
            nearest: Any = max((seventh + 0x8000) & 0x7FFF0000, _SMALLEST_NORMAL)
            chosen = np.int32(nearest if scale_bits[block] < _INFINITY else _NAN)
            scale_bits[block] = chosen
            inverses[block] = np.float32(1) / np.int32(chosen).view(np.float32)

        for block in range((count + _WIDTH - _index(1)) // _WIDTH):
            place, record = block * _WIDTH, (start // _WIDTH + block) * _RECORD
            scale, inverse = scales[block], inverses[block]
            mask = 0 if scale_bits[block] == _NAN else 0xFF  # A NaN's low bits vary by CPU.
            coded[record] = scale_bits[block] >> 16
            coded[record + _index(1)] = scale_bits[block] >> 24
            for i in range(_HALF):
                low = np.float32(tile[place + i] * inverse + _ROUNDER)
                high = np.float32(tile[place + _HALF + i] * inverse + _ROUNDER)
                pair = (low.view(np.int32) & 15) | (high.view(np.int32) << 4)
                coded[record + _HEAD + i] = pair & mask
                tile[place + i] = (low - _ROUNDER) * scale
                tile[place + _HALF + i] = (high - _ROUNDER) * scale

        for i in range(count):
            rounded[start + i] = tile[i]
            new_error[start + i] = totals[i] - tile[i]


def decode(coded: Array, values: Array) -> None:
    """Leaves out a last block that `values` has only part of."""
    for block in range(_index(len(values)) // _WIDTH):
        place, record = block * _WIDTH, block * _RECORD
        upper = np.uint32(coded[record]) | np.uint32(coded[record + _index(1)]) << 8
        scale = np.uint32(upper << 16).view(np.float32)
        for i in range(_HALF):
            pair = coded[record + _HEAD + i]
            values[place + i] = np.float32(np.int8(np.int8(pair << 4) >> 4)) * scale
            values[place + _HALF + i] = np.float32(np.int8(np.int8(pair) >> 4)) * scale


class Kernels(NamedTuple):
    encode: Callable[[Array, Array, Array, Array, Array], None]
    decode: Callable[[Array, Array], None]


def kernels_for(dtype: str) -> Kernels:
    read, written = vector(dtype, is_written=False), vector(dtype, is_written=True)
    return Kernels(
        compiled(encode, read, read, vector("uint8", is_written=True), written, written),
        compiled(decode, vector("uint8", is_written=False), written),
    )
