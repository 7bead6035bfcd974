"""Values as people read them."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

ABSENT = "-"
_BARS = "▁▂▃▄▅▆▇█"


def printable(text: str) -> str:
    """`text` on one line, with control and invisible characters as backslash escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def number(value: float | str | None) -> str:
    """The protocol gives a value that is not finite as its name, such as "NaN"."""
    if isinstance(value, str):
        return value
    return ABSENT if value is None else f"{value:.4g}"


def count(value: int | None) -> str:
    return ABSENT if value is None else f"{value:,}"


def size(nbytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"


def active_at(session: Mapping[str, Any]) -> float:
    """When it last stepped, if that is known. `updated_at` also moves when a lease is renewed."""
    return float(session.get("stepped_at") or session["updated_at"])


def step_rate(session: Mapping[str, Any]) -> str:
    """Steps a second, or a dash once the session has been idle for over 5 s and three steps."""
    rate = session["steps_per_second"]
    if not rate or time.time() - active_at(session) > max(5, 3 / rate):
        return ABSENT
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def ago(timestamp: float | None) -> str:
    if timestamp is None:
        return ABSENT
    seconds = time.time() - timestamp
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def setting(value: Any) -> str:
    """A setting on one line, such as `adam lr=0.001 betas=[0.9,0.999]`."""
    if isinstance(value, str):
        return value
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    options = {key: option for key, option in value.items() if option is not None}
    kind = options.pop("name", None) or options.pop("mode", None)
    words = [f"{key}={setting(option)}" for key, option in options.items()]
    return " ".join([kind, *words] if kind else words)


def sparkline(values: Sequence[float], width: int) -> str:
    """At most `width` bars, on a log scale if the values span decades."""
    if len(values) < 2:
        return ""
    if 0 < 100 * min(values) < max(values):
        heights = [math.log(value) for value in values]
    else:  # Scale into [-1, 1], so that no sum or difference overflows.
        largest = max(map(abs, values)) or 1
        heights = [value / largest for value in values]
    bars = min(width, len(heights))
    edges = [len(heights) * bar // bars for bar in range(bars + 1)]
    means = [fmean(heights[start:end]) for start, end in pairwise(edges)]
    low, span = min(means), max(means) - min(means) or 1
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)
