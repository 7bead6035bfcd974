"""A gradient as the bytes of a request: exact, lossy, or with named tensors."""

import numpy as np

from gradwire.protocol import buffers, packing, safetensors
from gradwire.protocol.codecs import BLOCK, Codec
from gradwire.protocol.layout import Array
from gradwire.stepping.gathering import Gathered
from gradwire.transport.messages import Batches

_CHUNK = 256 * BLOCK  # Values coded at a time, few enough to stay in the processor's cache.


class RawBody:
    """The values as they are. Any span of them can be sent alone."""

    def __init__(self, gradient: Gathered) -> None:
        self.gradient = gradient

    def nbytes(self, size: int) -> int:
        return size * self.gradient.selection.layout.dtype.itemsize

    def batches(self, start: int, stop: int) -> Batches:
        return [[piece.view(np.uint8).data for piece in self.gradient.span(start, stop)]]

    def as_received(self) -> Gathered:
        """The gradient that the service will read."""
        return self.gradient

    def carry(self, before: Array | None) -> Array | None:
        """The rounding error that is owed to the next gradient, once this one is used."""
        return before


class LossyBody(RawBody):
    """The values plus what earlier steps rounded away, coded only as they are about to be sent."""

    def __init__(self, gradient: Gathered, wire: Codec, carry: Array | None) -> None:
        super().__init__(gradient)
        self._wire = wire
        self._selection = selection = gradient.selection
        if carry is None:  # Adding -0.0 changes no bit, where +0.0 would flip a negative zero.
            self._owed = np.broadcast_to(np.array(-0.0, selection.layout.dtype), selection.size)
        else:
            self._owed = carry if selection.is_everything else carry[self._covered()]
        self._error = buffers.empty(selection.size, selection.layout.dtype)
        self._coded = buffers.empty(wire.nbytes(selection.size))
        self._rounded = np.empty(min(_CHUNK, selection.size), selection.layout.dtype)
        self._done = 0

    def nbytes(self, size: int) -> int:
        return self._wire.nbytes(size)

    def batches(self, start: int, stop: int) -> Batches:
        for first in range(start, stop, 4 * _CHUNK):
            last = min(first + 4 * _CHUNK, stop)
            self._code_until(last)
            yield [self._coded_span(first, last).data]

    def as_received(self) -> Gathered:
        size = self._selection.size
        self._code_until(size)
        values = buffers.empty(size, self._error.dtype)
        self._wire.decode(self._coded, values)
        return Gathered(self._selection, [values])

    def carry(self, before: Array | None) -> Array:
        self._code_until(self._selection.size)
        if self._selection.is_everything:
            return self._error
        layout = self._selection.layout
        carry = np.zeros(layout.size, layout.dtype) if before is None else before.copy()
        carry[self._covered()] = self._error
        return carry

    def _code_until(self, stop: int) -> None:
        while (start := self._done) < stop:
            end = min(start + _CHUNK, stop)
            pieces, rounded = self.gradient.span(start, end), self._rounded[: end - start]
            self._wire.encode_with_feedback(
                pieces[0] if len(pieces) == 1 else np.concatenate(pieces, out=rounded),
                self._coded_span(start, end),
                error=self._owed[start:end],
                new_error=self._error[start:end],
                rounded=rounded,
            )
            self._done = end

    def _coded_span(self, start: int, stop: int) -> Array:
        return self._coded[self.nbytes(start) : self.nbytes(stop)]

    def _covered(self) -> Array:
        layout = self._selection.layout
        return np.isin(np.arange(len(layout)), self._selection.tensors).repeat(layout.sizes)


def named_body(gathered: Gathered, hessian: Array | None = None) -> list[memoryview]:
    """A safetensors file, which also serves where order means nothing or rows are sparse."""
    tensors = packing.unpack(gathered.packed())
    if hessian is not None:
        tensors[safetensors.HESSIAN] = hessian
    return safetensors.dump(tensors)
