"""Reads the parts of a `wire` setting, in the forms in which other languages write JSON."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from gradwire.protocol.errors import Invalid, quoted


def unboxed(value: object) -> object:
    """The item of a list of one, which is how R writes a scalar. Anything else is unchanged."""
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def lowercase_keys(given: Mapping[Any, Any]) -> dict[str, Any]:
    return _without_repeats(given.items())


def parse_label(label: str) -> dict[str, Any]:
    """`low_rank;rank=16` as a mapping of the name and the options."""
    name, *options = label.split(";")
    return _without_repeats([("name", name), *(text.partition("=")[::2] for text in options)])


def number(value: object, kind: type, subject: str) -> int | float:
    """An option's value as its `kind`, which is `int` or `float`."""
    value = unboxed(value)
    is_readable = isinstance(value, str | Real) and not isinstance(value, bool)
    try:
        read = float(value) if is_readable else math.nan  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        read = math.nan
    if not math.isfinite(read) or (kind is int and not read.is_integer()):
        wanted = "a whole number" if kind is int else "a finite number"
        raise Invalid(f"{subject} must be {wanted}, not {quoted(value)}.")
    return int(read) if kind is int else read


def _without_repeats(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    read: dict[str, Any] = {}
    for given_key, value in items:
        key = str(given_key).strip().lower()
        if key in read:
            raise Invalid(f"{quoted(key)} is given twice; keep one.")
        read[key] = value
    return read
