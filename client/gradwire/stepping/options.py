"""The options of a step: fields for the query string, and named arrays for the body."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat, TypedDict
from urllib.parse import quote

import numpy as np

from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.protocol.layout import Array
from gradwire.transport.link import to_json
from gradwire.trees import to_array

_SPELLINGS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class StepOptions(TypedDict, total=False):
    """What may go with a gradient. `lr`, `optimizer` and `groups` hold for this update only."""

    loss: SupportsFloat | None
    weight: SupportsFloat | None
    lr: SupportsFloat | None
    optimizer: Mapping[str, Any] | None
    groups: Sequence[Mapping[str, Any]] | None
    hessian: Any


def _hessian(given: Any) -> Array:
    hessian = to_array("hessian", given)
    if hessian.dtype.kind not in "fiuV":
        raise Invalid(f"The Hessian holds {hessian.dtype.name} values; send real numbers.")
    return np.array(hessian, np.float64, ndmin=2)


_EXTRAS: dict[str, Callable[[Any], Array]] = {"hessian": _hessian}
"""The options that are arrays, each with a function that checks and copies the caller's value."""


def to_extras(options: Mapping[str, Any]) -> dict[str, Array]:
    """The options that travel as named arrays in the body, beside the gradient."""
    extras = {}
    for name, convert in _EXTRAS.items():
        if (given := options.get(name)) is not None:
            extras[name] = convert(given)
    return extras


def to_query(options: Mapping[str, Any]) -> str:
    """`&name=value` for each option that is not an array. Unknown options raise `TypeError`."""
    query = ""
    for name, value in options.items():
        if name not in StepOptions.__optional_keys__:
            advice = suggestion(name, StepOptions.__annotations__)
            raise TypeError(f"A step takes no argument {quoted(name)}; {advice}")
        if value is None or name in _EXTRAS:
            continue
        is_json = name in ("optimizer", "groups")
        query += f"&{name}={escape(to_json(value)) if is_json else number(name, value)}"
    return query


def number(name: str, value: Any) -> str:
    """A number as the protocol spells it, without any character that a URL must escape."""
    try:
        text = repr(float(value.item() if hasattr(value, "item") else value))
    except (TypeError, ValueError, RuntimeError):
        raise Invalid(f"{name} must be one number, not {quoted(value)}.") from None
    return _SPELLINGS.get(text) or text.replace("+", "")


def escape(text: str) -> str:
    """Escape text for a value in a query, or for one segment of a path."""
    return text if text.isascii() and text.isalnum() else quote(text, safe="").replace(".", "%2E")
