"""Reads a session's history. A 0.1.0 service keeps few points, and refuses a query string."""

import math
from typing import Any

from gradwire.protocol.errors import Invalid
from gradwire.stepping.options import escape
from gradwire.transport.effects import Operation
from gradwire.transport.link import Link

Point = dict[str, Any]

_EVERY_POINT = 1_000_000


def read(
    link: Link, path: str, first: int | None, last: int | None, points: int | None
) -> Operation[list[Point]]:
    if (first, last, points) == (None, None, None):
        reply = yield from link.call("GET", path)
        if not reply.get("thinned"):
            return list(reply["points"])
    fields = {"first": first, "last": last, "points": _EVERY_POINT if points is None else points}
    query = "&".join(f"{key}={escape(str(n))}" for key, n in fields.items() if n is not None)
    try:
        return list((yield from link.call("GET", f"{path}?{query}"))["points"])
    except Invalid:
        reply = yield from link.call("GET", path)
        if "thinned" in reply:  # The service is not 0.1.0, so the query itself is at fault.
            raise
    low, high = first or 0, math.inf if last is None else last
    return [point for point in reply["points"] if low <= point["step"] <= high]
