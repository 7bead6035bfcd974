"""The interfaces of a codec, and the error feedback that client and service share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol

import numpy as np

from gradwire.protocol.layout import Array, Shape

BLOCK = 256
"""A range of values that starts at a multiple of this can be coded without the rest."""

_CHUNK = 256 * BLOCK  # Values coded at a time, few enough for the temporaries to stay in cache.


class Coder(Protocol):
    def encode(self, values: Array, coded: Array, /) -> None: ...
    def decode(self, coded: Array, values: Array, /) -> None: ...


def feed_back(
    coder: Coder, values: Array, coded: Array, error: Array | None, new_error: Array, rounded: Array
) -> None:
    """Encode `values + error`, so that what one step rounds away is sent by a later one."""
    with np.errstate(all="ignore"):  # NaN and infinity pass through, to be refused later.
        np.add(values, 0 if error is None else error, out=new_error)
        coder.encode(new_error, coded)
        coder.decode(coded, rounded)
        new_error -= rounded


@dataclass(frozen=True)
class Codec:
    """A lossy encoding of floats. It keeps no state, so threads may share it.

    Its dataclass fields are its options. Each is an `int` or a `float` with a default, and
    `__post_init__` raises `Invalid` for one that is out of range.

    Every codec promises that:

    - Decoding gives the same bits on every CPU, since client, service and replay all do it.
    - A value that is not finite decodes as not finite, so that the receiver can refuse it.
    - Any bytes of the right length decode without an exception, and zero bytes decode as zeros.
    """

    name: ClassVar[str]
    """What selects this codec in the `wire` setting."""

    is_divisible: ClassVar[bool]
    """Whether a range that starts at a multiple of BLOCK can be coded without the rest."""

    is_portable: ClassVar[bool] = True
    """Whether encoding gives the same bits on every CPU. If not, the journal keeps the bytes."""

    @property
    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def label(self) -> str:
        """The codec as ASCII text, for headers and stored records: `low_rank;rank=16`."""
        return ";".join([self.name, *(f"{key}={value}" for key, value in self.options.items())])

    @property
    def setting(self) -> str | dict[str, Any]:
        """The codec as a JSON value: its name, with its options if it has any."""
        options = self.options
        return {"name": self.name, **options} if options else self.name

    @property
    def is_loaded(self) -> bool:
        """Whether coding can start without the wait for `load`."""
        return True

    def load(self) -> None:
        """Import or compile any kernels, which may take seconds. Coding does so if it must."""


class BlockCodec(Codec, ABC):
    """A codec of one flat vector, which ignores where its tensors begin.

    `values` is a contiguous float32 or float64 vector of any length, and `coded` is a uint8 vector
    of `nbytes(len(values))`. If `start` is a multiple of BLOCK, the bytes of `values[start:]` are
    `coded[nbytes(start):]`, which lets a step be sent in parts.

    A subclass gives `name`, `nbytes`, `encode_chunk` and `decode_chunk`. Callers use the other
    methods, which cut a long vector into chunks that fit the processor's cache.
    """

    is_divisible = True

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
            if 0 < len(values) <= _CHUNK:
                self.encode_chunk(values, coded)
                return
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
        """Encode `values + error`. The arguments are those of `Coding.encode_with_feedback`."""
        for span, coded_span in self._chunks(len(values)):
            carried = None if error is None else error[span]
            feed_back(
                self, values[span], coded[coded_span], carried, new_error[span], rounded[span]
            )

    def _chunks(self, size: int) -> Iterator[tuple[slice, slice]]:
        """Each chunk's place among the values, and among the bytes."""
        for start in range(0, size, _CHUNK):
            stop = min(start + _CHUNK, size)
            yield slice(start, stop), slice(self.nbytes(start), self.nbytes(stop))


class TensorCodec(Codec, ABC):
    """A codec of whole tensors, whose shapes it may use.

    Tensors of one shape come stacked, so that thousands of small ones take a few NumPy calls:
    `tensors` is a contiguous float32 or float64 array of shape `(count, *shape)`, and `coded` is a
    contiguous uint8 array of shape `(count, tensor_nbytes(shape))`.

    A tensor that the codec would not make smaller travels as plain values, and never comes here.
    """

    is_divisible = False

    @abstractmethod
    def tensor_nbytes(self, shape: Shape) -> int | None:
        """The number of bytes that a tensor takes, or None if the codec is not for this shape."""

    @abstractmethod
    def encode_tensors(self, tensors: Array, coded: Array) -> None:
        """Fill each row of `coded` from one of the tensors, which must not be changed."""

    @abstractmethod
    def decode_tensors(self, coded: Array, tensors: Array) -> None:
        """Fill each tensor from its row of `coded`, which may hold any bytes."""
