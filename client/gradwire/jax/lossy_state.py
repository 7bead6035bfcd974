"""The state under a lossy `wire`, which also has the rounding error that is yet to be sent."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from gradwire.jax.state import RemoteState
from gradwire.protocol.layout import Layout
from gradwire.stepping.saved_error import Feedback

# Release 0.1.0 had these wires, and the states that it saved must still fit the one from `init`.
_WITH_A_PLAIN_STATE = ("bfloat16", "int8")


class SavedError(NamedTuple):
    """A `Feedback` as bytes, since JAX may have no float64. Users save it, so its form is fixed."""

    values: Any
    """The error, flat and in the session's dtype."""
    notes: Any
    """Two float64: 1 if there is an error, and the latest gradient's norm or else NaN."""

    @classmethod
    def of(cls, feedback: Feedback | None, nbytes: int) -> Self:
        """`nbytes` is the size of `values`, which a state keeps whatever it is restored to."""
        if feedback is None or feedback.error.nbytes != nbytes:
            return cls(np.zeros(nbytes, np.uint8), np.zeros(2).view(np.uint8))
        norm = math.nan if feedback.grad_norm is None else feedback.grad_norm
        return cls(feedback.error.view(np.uint8), np.array([1.0, norm]).view(np.uint8))

    def feedback(self, layout: Layout) -> Feedback | None:
        has_error, norm = np.array(self.notes).view(np.float64).tolist()
        if not has_error or self.values.size != layout.nbytes:
            return None
        error = np.array(self.values).view(layout.dtype)
        return Feedback(error, None if math.isnan(norm) else norm)


class LossyState(NamedTuple):
    place: RemoteState
    error: SavedError


def state_has_error(wire: Any) -> bool:
    """Whether `init` gives a `LossyState`. The service keeps the error of the way down."""
    if isinstance(wire, Mapping):
        return "name" in wire or bool(wire.get("up"))
    return bool(wire) and wire not in _WITH_A_PLAIN_STATE
