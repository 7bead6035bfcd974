"""Tensors as JSON lists. NumPy alone would take `true` and "1" for numbers."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import numpy as np
import orjson

from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Layout, Packed, Rows

_NUMBERS = {float, int}
_NOT_FINITE = {"nan", "na", "inf", "infinity"}  # As R, JavaScript and Python spell them.
_MOST_DIMENSIONS = 32


def read_named(given: Any, field: str) -> dict[str, Array | Rows]:
    """Leaves out null tensors."""
    if not isinstance(given, dict):
        raise Invalid(f'{field} must be an object of names and values, as in {{"w":[1,2]}}.')
    if empty := [name for name, value in given.items() if value == {}]:
        raise Invalid(
            f"{quoted(empty[0])} is {{}}. JavaScript writes an ArrayBuffer or a Promise so: "
            'send an array of numbers. R writes NULL so: leave it out, or pass null = "null".'
        )
    return {name: _tensor(name, value) for name, value in given.items() if value is not None}


def read_array(name: str, given: Any) -> Array:
    """Null and the spellings of NaN become NaN, for the caller to refuse."""
    shape: list[int] = []
    level = [given]
    while list in (kinds := set(map(type, level))):
        lengths = set(map(len, level)) if kinds == {list} else {}
        if len(lengths) != 1 or len(shape) == _MOST_DIMENSIONS:
            raise Invalid(f"{quoted(name)} is ragged or too deep: each row must be of one length.")
        shape += lengths
        level = level[0] if len(level) == 1 else list(chain.from_iterable(level))
    if not kinds <= _NUMBERS:
        level = [value if type(value) in _NUMBERS else _nan(name, value) for value in level]
    try:
        return np.fromiter(level, np.float64, len(level)).reshape(shape)
    except OverflowError:
        raise Invalid(f"{quoted(name)} holds a number too large for a float.") from None


def came_flat(layout: Layout, tensors: Mapping[str, Array | Rows]) -> set[str]:
    arrays = ((name, t.values if isinstance(t, Rows) else t) for name, t in tensors.items())
    return {name for name, array in arrays if array.ndim == 1 and name in layout.index}


def write_named(packed: Packed, flat: Collection[str] = ()) -> dict[str, Any]:
    """Every tensor, for `dumps`. A float32 is widened, so that it prints as its exact double."""
    selection, layout = packed.selection, packed.selection.layout
    views = dict(selection.split(packed.values.astype(np.float64, copy=False)))
    named: dict[str, Any] = {}
    for tensor, (name, shape) in enumerate(zip(layout.names, layout.shapes, strict=True)):
        view = views[tensor] if tensor in views else np.zeros(shape)
        view = view.reshape(-1) if name in flat else view
        named[name] = view if view.ndim and view.size else view.tolist()
        if tensor in selection.rows:
            named[name] = {"indices": selection.rows[tensor].tolist(), "values": named[name]}
    return named


def dumps(document: Mapping[str, Any]) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def _tensor(name: str, given: Any) -> Array | Rows:
    if not (isinstance(given, dict) and given.keys() == {"indices", "values"}):
        return read_array(name, given)
    indices = read_array(name, given["indices"])
    if not ((abs(indices) < 2**53).all() and (indices == indices.round()).all()):
        raise Invalid(f"The indices of {quoted(name)} must be whole numbers.")
    return Rows(indices.astype(np.int64), read_array(name, given["values"]))


def _nan(name: str, value: Any) -> float:
    if value is None or (isinstance(value, str) and value.lstrip("+-").lower() in _NOT_FINITE):
        return np.nan
    if isinstance(value, str) and (" " in value.strip() or value.startswith("System.")):
        raise Invalid(
            f"{quoted(name)} holds the text {quoted(value)} in place of a list. "
            "In PowerShell, give ConvertTo-Json a larger -Depth."
        )
    if not isinstance(value, dict):
        shown = str(value).lower() if isinstance(value, bool) else f"the text {quoted(value)}"
        raise Invalid(f"{quoted(name)} holds {shown}; send numbers, without quotes.")
    if "0" in value:
        raise Invalid(
            f"{quoted(name)} is an object with numbers for keys, as JavaScript writes a typed "
            "array. Convert it with Array.from."
        )
    raise Invalid(
        f"{quoted(name)} is an object. Send a list of numbers, or rows as indices and values; "
        "for nested tensors, join the names with dots."
    )
