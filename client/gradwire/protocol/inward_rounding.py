"""Bounds in a narrow float type. The float32 nearest to 0.1 is above it, so it is no high side."""

from typing import Any

import numpy as np

from gradwire.protocol.layout import Array


def rounded_inwards(low: Array, high: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The nearest values of a narrower float type that are not outside these sides."""
    with np.errstate(over="ignore"):
        near_low, near_high, up = low.astype(dtype), high.astype(dtype), np.array(np.inf, dtype)
        return (
            np.where(near_low.astype(float) < low, np.nextafter(near_low, up), near_low),
            np.where(near_high.astype(float) > high, np.nextafter(near_high, -up), near_high),
        )
