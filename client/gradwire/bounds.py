"""Bounds as Python programs write them, turned into the protocol's `bounds` setting."""

import math
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Shape

Setting = dict[str, Any]
"""`[low, high]` by name or pattern, in what JSON can hold."""
Shapes = Mapping[str, Shape]

_OPEN_ENDS = -math.inf, math.inf
_FORMS = "Write (low, high), a pair for each parameter, or {name: (low, high)}."
_AMBIGUOUS = (
    "With two parameters, these bounds could be a pair for each, or their lows and their highs. "
    'Write {"*": (lows, highs)}.'
)


def to_setting(given: Any, shapes: Shapes, *, prefers_pairs: bool = False) -> Setting:
    """Read bounds by name, as `(low, high)`, as a pair for each parameter, or as SciPy's `Bounds`.

    Two lists of two could be either of the middle forms. They are refused unless `prefers_pairs`.
    """
    if isinstance(given, Mapping):
        return {name: _pair(_sides_of(pair)) for name, pair in _flattened(given)}
    sizes = [math.prod(shape) for shape in shapes.values()]
    size = sum(sizes)
    sides = [_shortened(side, size) for side in _unnamed_sides(given, size, prefers_pairs)]
    if len(shapes) == 1 or not any(isinstance(side, list) and len(side) > 1 for side in sides):
        return {"*": _pair(sides)}
    parts = [_split(side, sizes) for side in sides]
    return {name: _pair(pair) for name, *pair in zip(shapes, *parts, strict=True)}


def sides_for(setting: Setting | None, name: str, shape: Shape) -> tuple[Array, Array]:
    """A tensor's low and high sides, which broadcast to its shape. Open ends are infinite."""
    pairs = setting or {}
    matching = (pair for pattern, pair in pairs.items() if fnmatchcase(name, pattern))
    pair = pairs.get(name) or next(matching, None) or (None, None)
    try:
        low, high = (_fitted(side, end, shape) for side, end in zip(pair, _OPEN_ENDS, strict=True))
    except (TypeError, ValueError):
        raise Invalid(
            f"bounds: {quoted(pair)} does not fit {quoted(name)}, whose shape is {list(shape)}. "
            f"{_FORMS}"
        ) from None
    return low, high


def _flattened(tree: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys are joined with dots, as those of the parameters are."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{path}{key}.")
        else:
            yield f"{path}{key}", value


def _unnamed_sides(given: Any, size: int, prefers_pairs: bool) -> list[Any]:
    if not isinstance(items := _sides_of(given), list):
        raise Invalid(f"bounds cannot be {quoted(given)}. {_FORMS}")
    are_pairs = all(isinstance(item, list) and len(item) == 2 for item in items)
    if hasattr(given, "lb") or not (are_pairs and len(items) in (1, size)):
        if len(items) != 2:
            raise Invalid(f"bounds has {len(items)} entries, for {size} parameters. {_FORMS}")
        return items
    if len(items) == 2:
        if isinstance(given, tuple) and any(hasattr(side, "shape") for side in given):
            return items
        if not prefers_pairs:
            raise Invalid(_AMBIGUOUS)
    return [[pair[side] for pair in items] for side in (0, 1)]


def _sides_of(pair: Any) -> Any:
    return _plain((pair.lb, pair.ub) if hasattr(pair, "lb") else pair)


def _plain(value: Any) -> Any:
    """Arrays, tensors, tuples and iterators, as lists."""
    if type(value) is float:
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple | Iterator) else value


def _shortened(side: Any, size: int) -> Any:
    """One number in place of the same for every parameter, since the setting's size is limited."""
    is_whole = isinstance(side, list) and len(side) == size > 0 and not isinstance(side[0], list)
    return side[0] if is_whole and side.count(side[0]) == size else side


def _split(side: Any, sizes: list[int]) -> list[Any]:
    """A side over all parameters, cut into one for each tensor."""
    if not isinstance(side, list) or len(side) == 1:
        return [side] * len(sizes)
    if len(side) != sum(sizes):
        raise Invalid(f"bounds has {len(side)} values on a side, for {sum(sizes)}. {_FORMS}")
    stops = np.cumsum(sizes).tolist()
    return [side[stop - size : stop] for size, stop in zip(sizes, stops, strict=True)]


def _pair(pair: Any) -> Any:
    """What is no pair is left for the service to name, or to take for a removal."""
    if not (isinstance(pair, list) and len(pair) == 2):
        return pair
    return [_side(side, end) for side, end in zip(pair, _OPEN_ENDS, strict=True)]


def _side(side: Any, open_end: float) -> Any:
    """With null for each open end, since JSON has no infinity."""
    if isinstance(side, list):
        return [_side(each, open_end) for each in side]
    return None if side == open_end else side


def _fitted(side: Any, open_end: float, shape: Shape) -> Array:
    array = np.array(side, np.float64)  # Null becomes NaN.
    array[np.isnan(array)] = open_end
    if array.size == 1:
        return array.reshape(())
    if array.size == math.prod(shape) and array.squeeze().ndim == 1:
        return array.reshape(shape)
    return np.broadcast_to(array, shape)
