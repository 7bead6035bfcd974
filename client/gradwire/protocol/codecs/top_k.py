"""Only the largest values of each tensor: their indices, then the values in bfloat16."""

import math
from dataclasses import dataclass

import numpy as np

from gradwire.protocol.codecs._base import TensorCodec
from gradwire.protocol.codecs._halves import HALF, upper_halves, widened
from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Shape


@dataclass(frozen=True)
class TopK(TensorCodec):
    """Among equal magnitudes, the lower index is kept."""

    name = "top_k"

    fraction: float = 0.02
    """The share of each tensor's values that is kept. At least one always is."""

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 1:
            raise Invalid(
                f"The fraction of top_k must be above 0 and at most 1, not {self.fraction};"
                " 0.02 keeps 2% of the values."
            )

    def tensor_nbytes(self, shape: Shape) -> int | None:
        size = math.prod(shape)
        if size > 1 << 32:
            return None
        return self._kept(size) * (_index_type(size).itemsize + HALF.itemsize)

    def encode_tensors(self, tensors: Array, coded: Array) -> None:
        rows = tensors.reshape(len(tensors), -1).astype(np.float32, copy=False)
        indices, halves = self._fields(coded, rows.shape[1])
        # As integers, magnitudes keep their order, and NaN is the largest.
        chosen = _largest(rows.view(np.int32) & 0x7FFFFFFF, indices.shape[1])
        indices[...] = chosen % rows.shape[1]
        halves[...] = upper_halves(rows.reshape(-1)[chosen])

    def decode_tensors(self, coded: Array, tensors: Array) -> None:
        rows = tensors.reshape(len(tensors), -1)
        indices, halves = self._fields(coded, rows.shape[1])
        values = widened(halves)
        is_ascending = (indices[:, 1:] > indices[:, :-1]).all(axis=1)
        is_valid = is_ascending & (indices[:, -1] < rows.shape[1]) & np.isfinite(values).all(axis=1)
        valid = np.flatnonzero(is_valid)
        rows[...] = 0
        rows[valid[:, None], indices[valid]] = values[valid]
        rows[~is_valid & coded.any(axis=1)] = np.nan

    def _kept(self, size: int) -> int:
        return max(int(self.fraction * size), 1)

    def _fields(self, coded: Array, size: int) -> tuple[Array, Array]:
        """Views of each tensor's indices and of its values."""
        border = self._kept(size) * _index_type(size).itemsize
        return coded[:, :border].view(_index_type(size)), coded[:, border:].view(HALF)


def _index_type(size: int) -> np.dtype:
    return np.dtype("<u2" if size <= 1 << 16 else "<u4")


def _largest(magnitudes: Array, count: int) -> Array:
    """Where each row's `count` largest are in the flattened matrix, ascending, a row for each."""
    least = np.partition(magnitudes, -count, axis=1)[:, -count, None]
    is_kept = magnitudes >= least
    if np.count_nonzero(is_kept) > count * len(magnitudes):
        is_tied = magnitudes == least
        room = count - np.count_nonzero(magnitudes > least, axis=1, keepdims=True)
        is_kept &= ~is_tied | (np.cumsum(is_tied, axis=1, dtype=np.uint32) <= room)
    return np.flatnonzero(is_kept).reshape(-1, count)


CODEC = TopK()
