"""The service's side of error feedback: it applies the deltas that it sends, as rounded."""

from collections.abc import Mapping

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.codecs import feed_back
from gradwire.protocol.layout import Array, Packed, Selection
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.arrays.vectors import CODED_DELTAS, Coded
from gradwire_service.sessions.machine.tensors import ROUNDING_ERROR, Tensors

NEIGHBOURS = "neighbours"
"""A slice's recorded array of the other slices' values in its seams."""
_LARGEST_ROUNDED = 1e30  # Below this, rounding a delta cannot tip a parameter over to infinity.


def can_be_rounded(squares: float) -> bool:
    """Given the sum of the deltas' squares."""
    return squares < _LARGEST_ROUNDED**2


def with_error(tensors: Tensors, deltas: Packed) -> Array:
    """The values that a codec is given for these deltas."""
    error = _error_of(tensors, deltas.selection)
    with np.errstate(all="ignore"):
        values: Array = deltas.values + (0 if error is None else error)
    return values


def _error_of(tensors: Tensors, selection: Selection) -> Array | None:
    error = tensors.named.get(ROUNDING_ERROR)
    if error is None or selection.is_everything:
        return error
    return arithmetic.gather(Packed(selection.layout.everything, error), selection).values


class Rounding:
    """Codes one update's deltas. The session's rounding error stays as it is until `keep_error`."""

    def __init__(self, tensors: Tensors, coded: Coded) -> None:
        self._coded, selection = coded, coded.coding.selection
        self._error = _error_of(tensors, selection)
        self._new_error = Packed(selection, buffers.empty(selection.size, selection.layout.dtype))

    @property
    def to_record(self) -> dict[str, Array]:
        return {} if self._coded.coding.codec.is_portable else {CODED_DELTAS: self._coded.data}

    def round(self, deltas: Array, start: int, stop: int, recorded: Mapping[str, Array]) -> None:
        """Code a stretch of the deltas, and replace it with what the callers will decode."""
        coding, coded, values = (
            self._coded.coding,
            self._coded.span(start, stop),
            deltas[start:stop],
        )
        error = None if self._error is None else self._error[start:stop]
        new_error = self._new_error.values[start:stop]
        if CODED_DELTAS in recorded:
            replay = _Replay(Coded(coding, recorded[CODED_DELTAS]), start, stop)
            feed_back(replay, values, coded, error, new_error, values)
        else:
            coding.encode_with_feedback(
                *(values, coded, start),
                error=error,
                new_error=new_error,
                rounded=values,
                neighbours=recorded.get(NEIGHBOURS),
            )

    def keep_error(self, tensors: Tensors) -> None:
        selection, layout = self._new_error.selection, self._new_error.selection.layout
        if selection.is_everything:
            tensors.named[ROUNDING_ERROR] = self._new_error.values
        else:
            error = tensors.named.setdefault(ROUNDING_ERROR, np.zeros(layout.size, layout.dtype))
            arithmetic.scatter(self._new_error, Packed(layout.everything, error))


class _Replay:
    """A coder whose encoding is the one that the journal holds."""

    def __init__(self, recorded: Coded, start: int, stop: int) -> None:
        self._coding, self._data, self._start = recorded.coding, recorded.span(start, stop), start

    def encode(self, values: Array, coded: Array) -> None:
        coded[:] = self._data

    def decode(self, coded: Array, values: Array) -> None:
        self._coding.decode(coded, values, self._start)
