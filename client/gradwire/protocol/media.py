"""The three encodings of a body, and how the fields beside a binary body are written."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Layout, Selection

JSON = "application/json"
RAW = "application/octet-stream"
SAFETENSORS = "application/x-safetensors"
BASIS_BYTES = 16
CURL_HINT = "With curl, send binary data by --data-binary, since -d drops bytes."

_PREFIX = "gradwire-"
_FLAGS = {"applied", "pending", "restarted", "done", "converged"}
_FLAG_TEXTS = {True: b"true", False: b"false"}
_COUNTS = {"step", "staleness", "replaced_at"}
_NUMBERS = {"lr", "grad_norm", "damping", "loss", "epsilon"}


def to_headers(fields: Mapping[str, Any]) -> list[tuple[bytes, bytes]]:
    """`grad_norm` becomes `gradwire-grad-norm`, and so on."""
    if "reason" in fields:
        fields = {**fields, "reason": quote(fields["reason"], safe=" ',:;()=")}
    return [
        (_header(name), _FLAG_TEXTS[value] if name in _FLAGS else str(value).encode())
        for name, value in fields.items()
    ]


def from_headers(headers: Mapping[str, str]) -> dict[str, Any]:
    """The inverse of `to_headers`. The headers' names must be in lower case."""
    return {
        field[0]: field[1](text) for header, text in headers.items() if (field := _field(header))
    }


@lru_cache(maxsize=256)
def _header(name: str) -> bytes:
    return (_PREFIX + name.replace("_", "-")).encode()


@lru_cache(maxsize=256)
def _field(header: str) -> tuple[str, Callable[[str], Any]] | None:
    """The name of the field that a header holds, and the function that parses its text."""
    if not header.startswith(_PREFIX):
        return None
    name = header.removeprefix(_PREFIX).replace("-", "_")
    if name in _FLAGS:
        return name, "true".__eq__
    if name == "reason":
        return name, unquote
    return name, int if name in _COUNTS else float if name in _NUMBERS else str


def to_skip(selection: Selection) -> str:
    """The tensors that a selection leaves out, by place in the layout: `0,4-7`."""
    if len(selection.tensors) == len(selection.layout):
        return ""
    skipped = np.ones(len(selection.layout), bool)
    skipped[selection.tensors] = False
    return to_places(skipped)


def from_skip(layout: Layout, skip: str) -> Selection:
    """The inverse of `to_skip`."""
    skipped = from_places(layout, skip, "skip")
    return layout.everything if skipped is None else Selection(layout, np.flatnonzero(~skipped))


def to_places(marked: Array | None) -> str:
    """A mask over a layout's tensors, as places and ranges of places: `0,4-7`."""
    if marked is None:
        return ""
    runs = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2).tolist()
    return ",".join(str(first) if first + 1 == end else f"{first}-{end - 1}" for first, end in runs)


def from_places(layout: Layout, places: str, field: str) -> Array | None:
    """The inverse of `to_places`, for the text of the field with this name."""
    if not places:
        return None
    marked = np.zeros(len(layout), bool)
    for span in places.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", span)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if not first <= last < len(layout):
            raise Invalid(
                f"{field}: {quoted(span)} is not a place in the layout, or a range of places, "
                f"from 0 to {len(layout) - 1}. Write it as in {field}=0,4-7."
            )
        marked[first : last + 1] = True
    return marked
