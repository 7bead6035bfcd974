"""The `bounds` setting: how it is written, and which tensor gets which pair."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, WithJsonSchema

from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.protocol.layout import Array, Layout, Shape
from gradwire_service.sessions.config.grouping import Names

_MOST_VALUES, _MOST_DIMENSIONS = 1_000_000, 32
_OPEN_ENDS = -math.inf, math.inf
_SIDE = {"anyOf": [{"type": "number"}, {"type": "null"}, {"type": "array", "items": {}}]}
_PAIR = {"type": "array", "items": _SIDE, "minItems": 2, "maxItems": 2}


def _read_bounds(given: Any) -> dict[str, list[Any]] | None:
    """As plain JSON, with null for each open end. A null pair is left out, so PATCH removes it."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise ValueError('write an object of names and pairs, as in {"w":[0,null]}')
    pairs = {key: pair for key, pair in given.items() if pair not in (None, {}, [])}
    for key, pair in pairs.items():
        if not (isinstance(pair, list | tuple) and len(pair) == 2):
            raise ValueError(
                f"{quoted(key)} takes [low, high], where each is a number, null or an array "
                f"with a value for each parameter, not {quoted(pair)}"
            )
    if (count := _count_values(list(pairs.values()))) > _MOST_VALUES:
        raise ValueError(
            f"they hold {count:,} values, and may hold {_MOST_VALUES:,}. "
            "Give one number for a whole tensor, or one row for all its rows"
        )
    return {
        key: [_read_side(key, side, end) for side, end in zip(pair, _OPEN_ENDS, strict=True)]
        for key, pair in sorted(pairs.items())
    } or None


BoundsSetting = Annotated[
    dict[str, list[Any]] | None,
    BeforeValidator(_read_bounds),
    WithJsonSchema(
        {"anyOf": [{"type": "object", "additionalProperties": _PAIR}, {"type": "null"}]}
    ),
]


def pairs_by_tensor(layout: Layout, bounds: Mapping[str, list[Any]]) -> dict[int, list[Array]]:
    """The low and high side of each bounded tensor, as arrays that broadcast to its shape."""
    pairs, fitted = {}, {}
    for tensor, key in _keys_by_tensor(layout, bounds).items():
        if (kind := (key, layout.shapes[tensor])) not in fitted:
            fitted[kind] = _fit_pair(bounds[key], layout.names[tensor], layout.shapes[tensor])
        pairs[tensor] = fitted[kind]
    return pairs


def element(name: str, shape: Shape, place: int) -> str:
    """One parameter of a tensor, for a message: 'w'[1, 0]."""
    index = [int(each) for each in np.unravel_index(place, shape)]
    return quoted(name) + (str(index) if math.prod(shape) > 1 else "")


def _count_values(given: Any, depth: int = 0) -> int:
    if not isinstance(given, list | tuple):
        return 1
    if depth > _MOST_DIMENSIONS:
        raise ValueError("an array is nested too deep")
    if {list, tuple}.isdisjoint(map(type, given)):
        return len(given)
    return sum(_count_values(each, depth + 1) for each in given)


def _read_side(key: str, given: Any, open_end: float) -> Any:
    if type(given) is float and math.isfinite(given):
        return given
    if given in (None, {}, [], "NA"):  # As R and MATLAB write null.
        return None
    if isinstance(given, list | tuple):
        return [_read_side(key, each, open_end) for each in given]
    with suppress(TypeError, ValueError, OverflowError):
        if (number := float(given)) == open_end:
            return None
        if math.isfinite(number) and not isinstance(given, bool):
            return number
    side = "low" if open_end < 0 else "high"
    raise ValueError(
        f"{quoted(key)} has {quoted(given)} on its {side} side: write a number or null"
    )


def _keys_by_tensor(layout: Layout, bounds: Mapping[str, list[Any]]) -> dict[int, str]:
    """A name beats a pattern. Patterns must agree, since a JSON object has no order."""
    keys = {layout.index[key]: key for key in bounds if key in layout.index}
    names = Names(layout.names)
    for pattern in (key for key in bounds if key not in layout.index):
        if not (tensors := names.matching(pattern)):
            raise Invalid(
                f"bounds: {quoted(pattern)} matches no tensor. Correct it or leave it out; "
                f"{suggestion(pattern, layout.names)}"
            )
        for tensor in tensors:
            other = keys.setdefault(tensor, pattern)
            if other not in layout.index and other != pattern and bounds[other] != bounds[pattern]:
                raise Invalid(
                    f"bounds: both {quoted(other)} and {quoted(pattern)} match "
                    f"{quoted(layout.names[tensor])}. Narrow one, or give that tensor by name."
                )
    return keys


def _fit_pair(pair: list[Any], name: str, shape: Shape) -> list[Array]:
    sides = [_fit_side(side, end, name, shape) for side, end in zip(pair, _OPEN_ENDS, strict=True)]
    if (sides[0] > sides[1]).any():
        low, high = (np.broadcast_to(side, shape) for side in sides)
        if (is_crossed := low > high).any():  # An empty tensor has no such place.
            place = int(is_crossed.argmax())
            raise Invalid(
                f"bounds: {element(name, shape, place)} has the low side {low.flat[place]:g} "
                f"above the high side {high.flat[place]:g}. Write [low, high]."
            )
    return sides


def _fit_side(side: Any, open_end: float, name: str, shape: Shape) -> Array:
    try:
        array = np.array(side, np.float64)  # Null becomes NaN.
    except ValueError:
        raise Invalid(f"bounds: an array for {quoted(name)} has rows of unequal length.") from None
    array[np.isnan(array)] = open_end
    if array.size == 1:
        return array.reshape(())
    if array.size == math.prod(shape) and array.squeeze().ndim == 1:
        return array.reshape(shape)
    with suppress(ValueError):
        if np.broadcast_shapes(array.shape, shape) == shape:
            return array
    raise Invalid(
        f"bounds: an array of shape {list(array.shape)} does not fit {quoted(name)}, whose shape "
        f"is {list(shape)}. Write [lows, highs], with a value for each parameter on each side."
    )
