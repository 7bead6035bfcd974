"""The interface of a codec, and the error feedback that client and service share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from gradwire.protocol.layout import Array

BLOCK = 256
"""A range of values that starts at a multiple of this can be coded without the rest."""

_CHUNK = 256 * BLOCK  # Values coded at a time, few enough for the temporaries to stay in cache.


class Codec(ABC):
    """A lossy encoding of a flat vector of floats. It keeps no state, so threads may share it.

    `values` is a contiguous float32 or float64 vector of any length, and `coded` is a uint8 vector
    of `nbytes(len(values))`. If `start` is a multiple of BLOCK, the bytes of `values[start:]` are
    `coded[nbytes(start):]`, which lets a step be sent in parts. A value that is not finite must
    decode as not finite, so that the receiver can refuse it.

    A subclass gives `name`, `nbytes`, `encode_chunk` and `decode_chunk`. Callers use the other
    methods, which cut a long vector into chunks that fit the processor's cache.
    """

    name: str
    """The value of the `wire` setting that selects this codec."""

    @abstractmethod
    def nbytes(self, size: int) -> int:
        """The number of bytes that `size` values take."""

    @abstractmethod
    def encode_chunk(self, values: Array, coded: Array) -> None:
        """Fill `coded` from one chunk of values, which must not be changed."""

    @abstractmethod
    def decode_chunk(self, coded: Array, values: Array) -> None:
        """Fill `values` from one chunk's bytes, which may be any bytes of the right length."""

    def encode(self, values: Array, coded: Array) -> None:
        """Fill `coded` from `values`."""
        with np.errstate(all="ignore"):
            for span, coded_span in self._chunks(len(values)):
                self.encode_chunk(values[span], coded[coded_span])

    def decode(self, coded: Array, values: Array) -> None:
        """Fill `values` from `coded`."""
        if 0 < len(values) <= _CHUNK:  # One chunk needs no slicing, which a small step would feel.
            self.decode_chunk(coded, values)
            return
        for span, coded_span in self._chunks(len(values)):
            self.decode_chunk(coded[coded_span], values[span])

    def encode_with_feedback(
        self, values: Array, coded: Array, *, error: Array | None, new_error: Array, rounded: Array
    ) -> None:
        """Encode `values + error`, so that what one step rounds away is sent by a later one.

        Args:
            error: The `new_error` of the previous call. None counts as 0.
            new_error: Receives what was rounded away: `values + error - rounded`.
            rounded: Receives what the other side will decode. It may be `values` itself.
        """
        with np.errstate(all="ignore"):  # NaN and infinity pass through, to be refused later.
            for span, coded_span in self._chunks(len(values)):
                exact, chunk, decoded = new_error[span], coded[coded_span], rounded[span]
                np.add(values[span], 0 if error is None else error[span], out=exact)
                self.encode_chunk(exact, chunk)
                self.decode_chunk(chunk, decoded)
                exact -= decoded

    def _chunks(self, size: int) -> Iterator[tuple[slice, slice]]:
        """Each chunk's place among the values, and among the bytes."""
        for start in range(0, size, _CHUNK):
            stop = min(start + _CHUNK, size)
            yield slice(start, stop), slice(self.nbytes(start), self.nbytes(stop))
