"""The fields that travel beside a binary gradient, as a query string."""

from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat, TypedDict
from urllib.parse import quote

from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.transport.link import to_json

_SPELLINGS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class StepOptions(TypedDict, total=False):
    """What may go with a gradient. `lr`, `optimizer` and `groups` hold for this update only."""

    loss: SupportsFloat | None
    weight: SupportsFloat | None
    lr: SupportsFloat | None
    optimizer: Mapping[str, Any] | None
    groups: Sequence[Mapping[str, Any]] | None
    hessian: Any


def to_query(options: Mapping[str, Any]) -> str:
    """`&name=value` for each option but the Hessian, which goes in the body."""
    query = ""
    for name, value in options.items():
        if name not in StepOptions.__optional_keys__:
            advice = suggestion(name, StepOptions.__annotations__)
            raise TypeError(f"A step takes no argument {quoted(name)}; {advice}")
        if value is None or name == "hessian":
            continue
        is_json = name in ("optimizer", "groups")
        query += f"&{name}={escape(to_json(value)) if is_json else number(name, value)}"
    return query


def number(name: str, value: Any) -> str:
    """As the protocol spells it, and with nothing that a URL would have to escape."""
    try:
        text = repr(float(value.item() if hasattr(value, "item") else value))
    except (TypeError, ValueError, RuntimeError):
        raise Invalid(f"{name} must be one number, not {quoted(value)}.") from None
    return _SPELLINGS.get(text) or text.replace("+", "")


def escape(text: str) -> str:
    """Text as a value in a query, or as one segment of a path."""
    return text if text.isascii() and text.isalnum() else quote(text, safe="").replace(".", "%2E")
