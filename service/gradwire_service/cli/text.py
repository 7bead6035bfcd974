"""Values as people read them."""

import json
import math
import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

ABSENT = "-"
_BARS = "▁▂▃▄▅▆▇█"


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would obey or hide spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def number(value: float | str | None) -> str:
    """Four digits. The service writes what is not finite as a string, such as "NaN"."""
    if value is None:
        return ABSENT
    return value if isinstance(value, str) else f"{value:.4g}"


def count(value: int | None) -> str:
    return ABSENT if value is None else f"{value:,}"


def pace(steps_per_second: float | None) -> str:
    if not steps_per_second:
        return ABSENT
    return f"{steps_per_second:,.0f}" if steps_per_second >= 100 else f"{steps_per_second:.3g}"


def ago(moment: float | None) -> str:
    if moment is None:
        return ABSENT
    seconds = time.time() - moment
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def setting(value: Any) -> str:
    """A setting on one line, such as `adam lr=0.001 betas=[0.9,0.999]`."""
    if not isinstance(value, dict):
        return value if isinstance(value, str) else _compact(value)
    options = {key: option for key, option in value.items() if option is not None}
    kind = options.pop("name", None) or options.pop("mode", None)
    words = [f"{key}={setting(option)}" for key, option in options.items()]
    return " ".join([kind, *words] if kind else words)


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def sparkline(values: Sequence[float | str], width: int) -> str:
    """The finite values as at most `width` bars, on a log scale if they span decades."""
    heights = [value for value in values if not isinstance(value, str)]
    if len(heights) < 2:
        return ""
    if 0 < 100 * min(heights) < max(heights):
        heights = [math.log(height) for height in heights]
    else:  # To within [-1, 1], so that no sum or difference overflows.
        largest = max(map(abs, heights)) or 1
        heights = [height / largest for height in heights]
    bars = min(width, len(heights))
    edges = [len(heights) * bar // bars for bar in range(bars + 1)]
    means = [fmean(heights[start:end]) for start, end in pairwise(edges)]
    low, span = min(means), max(means) - min(means) or 1
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)
