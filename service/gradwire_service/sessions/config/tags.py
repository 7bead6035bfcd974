"""The setting `tags`: the caller's own words for a session, which change nothing that it does."""

import math
from typing import Annotated, Any

from msgspec.json import encode
from pydantic import BeforeValidator

MOST_TAG_BYTES = 2000
"""They are in the summary, which every commit stores."""


def _read_tags(given: Any) -> Any:
    """A null value takes its key out, and R writes each value as a list of one."""
    if isinstance(given, dict):
        values = (v[0] if isinstance(v, list) and len(v) == 1 else v for v in given.values())
        tags: Any = {k: v for k, v in zip(given, values, strict=True) if v not in (None, {}, [])}
        is_plain = all(map(_is_plain, tags.values()))
    else:
        tags = given if isinstance(given, list) else [given]
        is_plain = all(isinstance(tag, str) for tag in tags)
    if not is_plain:
        raise ValueError("write a list of strings, or an object of strings, numbers and booleans")
    if (nbytes := len(encode(tags))) > MOST_TAG_BYTES:
        raise ValueError(f"they may take {MOST_TAG_BYTES:,} bytes as JSON, and take {nbytes:,}")
    return tags or None


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


Tags = Annotated[
    list[str] | dict[str, bool | int | float | str] | None, BeforeValidator(_read_tags)
]
