"""Progress bars, for terminals only and only once the work has lasted a moment."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_SMALLEST_WITH_BAR = 8 << 20


@contextmanager
def bar(label: str, total: int | None, shown: bool, **style: Any) -> Iterator[Callable[[int], Any]]:
    """Yields a function to call with each amount of work that is done."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from tqdm import tqdm  # Slow to import, and most programs never draw a bar.

    with tqdm(desc=label, total=total, delay=0.5, leave=False, **style) as meter:
        yield meter.update


@contextmanager
def transfer(label: str, nbytes: int | None) -> Iterator[Callable[[int], Any]]:
    shown = nbytes is None or nbytes >= _SMALLEST_WITH_BAR
    with bar(label, nbytes, shown, unit="B", unit_scale=True) as advance:
        yield advance
