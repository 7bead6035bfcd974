"""What a session's `bounds` do: refuse a point outside them, and shorten deltas that lead out."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol.errors import Invalid
from gradwire.protocol.inward_rounding import rounded_inwards
from gradwire.protocol.layout import Array, Layout, Packed, Selection
from gradwire.protocol.slices import Slice
from gradwire_service.optim import Box
from gradwire_service.optim.slot_arrays import tensor_view
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.config.bounds import element, pairs_by_tensor


class Fence(NamedTuple):
    """The parameters that one update covers, with their bounds."""

    params: Array
    box: Box

    def confine(self, deltas: Array, start: int, stop: int) -> None:
        stretch = slice(start, stop)
        box = Box(self.box.low[stretch], self.box.high[stretch])
        box.confine(self.params[stretch], deltas[stretch])


class Bounding:
    """Bounds, matched with a layout. It takes no memory for the parameters until `box` is used."""

    def __init__(self, layout: Layout, bounds: Mapping[str, list[Any]]) -> None:
        self._layout, self._pairs = layout, pairs_by_tensor(layout, bounds)

    def within(self, layout: Slice) -> "Bounding":
        """The same bounds, for one slice's pieces."""
        own = Bounding(layout, {})
        for place, (tensor, first, _, shape) in enumerate(layout.pieces):
            if tensor in self._pairs and (size := math.prod(shape)):
                low, high = (
                    np.broadcast_to(side, self._layout.shapes[tensor])
                    .flat[first : first + size]
                    .reshape(shape)
                    if side.ndim
                    else side
                    for side in self._pairs[tensor]
                )
                own._pairs[place] = [low, high]
        return own

    @cached_property
    def box(self) -> Box:
        layout = self._layout
        box = Box(*map(np.array, Box.endless(layout.size, layout.dtype)))
        for tensor, (low, high) in self._pairs.items():
            for side, values in zip(box, _held_sides(low, high, layout.dtype), strict=True):
                tensor_view(layout, side, tensor)[...] = values
        return box

    def fence(self, params: Array, selection: Selection) -> Fence:
        arrays = [params, *self.box]
        if not selection.is_everything:
            wholes = (Packed(self._layout.everything, array) for array in arrays)
            arrays = [arithmetic.gather(whole, selection).values for whole in wholes]
        return Fence(arrays[0], Box(*arrays[1:]))

    def room(self, params: Array) -> Array:
        """Two rows: the least and the greatest delta of each parameter."""
        below, above = np.array(self.box, np.float64) - params
        return np.array([np.minimum(below, 0), np.maximum(above, 0)])

    @np.errstate(over="ignore")
    def require_inside(self, params: Array, advice: str = "Start inside them.") -> None:
        """A parameter that was written as its bound passes, however float32 rounds the two."""
        layout = self._layout
        for tensor, pair in self._pairs.items():
            values = tensor_view(layout, params, tensor)
            low, high = (side.astype(layout.dtype) for side in pair)
            if (is_outside := (values < low) | (values > high)).any():
                place, shape = int(is_outside.argmax()), values.shape
                low, high = (np.broadcast_to(side, shape).flat[place] for side in pair)
                raise Invalid(
                    f"{_element(layout, tensor, place)} is {values.flat[place]!s}, "
                    f"outside its bounds [{low}, {high}]. {advice}"
                )


def _element(layout: Layout, tensor: int, place: int) -> str:
    if isinstance(layout, Slice):
        piece = layout.pieces[tensor]
        layout, tensor, place = layout.whole, piece.tensor, piece.first + place
    return element(layout.names[tensor], layout.shapes[tensor], place)


@np.errstate(over="ignore")
def _held_sides(low: Array, high: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    inner_low, inner_high = rounded_inwards(low, high, dtype)
    is_empty = inner_low > inner_high  # No float32 is between them, so the nearest must do.
    near_low, near_high = low.astype(dtype), high.astype(dtype)
    return np.where(is_empty, near_low, inner_low), np.where(is_empty, near_high, inner_high)
