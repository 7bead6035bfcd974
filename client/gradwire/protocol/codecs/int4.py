"""Blocks of a bfloat16 scale and 64 levels of four bits. A value is its level times the scale."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

import numpy as np

from gradwire.protocol.codecs._base import BlockCodec
from gradwire.protocol.layout import Array

if TYPE_CHECKING:
    from gradwire.protocol.codecs._int4_kernels import Kernels

_WIDTH = 64  # Values that share a scale. It must divide BLOCK.
_RECORD = 34
_DTYPES = np.dtype(np.float32), np.dtype(np.float64)

_loaded: dict[np.dtype, Kernels] = {}
_loading = threading.Lock()


class Int4(BlockCodec):
    """A block's largest magnitude becomes 7. The last block is padded with zeros.

    The kernels check no bounds, so the lengths are checked here.
    """

    name = "int4"

    @property
    def is_loaded(self) -> bool:
        return len(_loaded) == len(_DTYPES)

    def load(self) -> None:
        for dtype in _DTYPES:
            _kernels(dtype)

    def nbytes(self, size: int) -> int:
        return -(-size // _WIDTH) * _RECORD

    def encode_chunk(self, values: Array, coded: Array) -> None:
        error, rounded = np.empty((2, len(values)), values.dtype)
        self.encode_with_feedback(values, coded, error=None, new_error=error, rounded=rounded)

    def encode_with_feedback(
        self, values: Array, coded: Array, *, error: Array | None, new_error: Array, rounded: Array
    ) -> None:
        """What the base class does, in one pass over memory."""
        dtype = new_error.dtype
        self._check_lengths(coded, values, error, new_error, rounded)
        if error is not None:
            # A broadcast error is one value, which needs no array of the full length.
            is_broadcast = error.strides == (0,)
            error = np.ascontiguousarray(error[:1] if is_broadcast else error, dtype)
        values = np.ascontiguousarray(values, dtype)
        _kernels(dtype).encode(
            values, np.zeros(1, dtype) if error is None else error, coded, new_error, rounded
        )

    def decode_chunk(self, coded: Array, values: Array) -> None:
        self._check_lengths(coded, values)
        decode = _kernels(values.dtype).decode
        decode(coded, values)
        if rest := len(values) % _WIDTH:
            last = np.empty(_WIDTH, values.dtype)
            decode(coded[-_RECORD:], last)
            values[-rest:] = last[:rest]

    decode = decode_chunk  # One pass gains nothing from chunks, and each would retake the GIL.

    def _check_lengths(self, coded: Array, values: Array, *others: Array | None) -> None:
        size = len(values)
        are_alike = all(other is None or len(other) == size for other in others)
        if len(coded) != self.nbytes(size) or not are_alike:
            raise ValueError(f"The arrays do not all have the length for {size} values of int4.")


def _kernels(dtype: np.dtype) -> Kernels:
    if dtype not in _loaded:
        with _loading:
            if dtype not in _loaded:
                _loaded[dtype] = _compile(dtype)
    return _loaded[dtype]


def _compile(dtype: np.dtype) -> Kernels:
    try:
        from gradwire.protocol.codecs._int4_kernels import kernels_for
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"The int4 wire needs {error.name}: pip install 'gradwire-client[int4]'.",
            name=error.name,
        ) from error
    return kernels_for(dtype.name)


CODEC = Int4()
