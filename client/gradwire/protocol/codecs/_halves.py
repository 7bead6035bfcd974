"""A bfloat16 as the upper half of a float32's bits, which needs no import of ml_dtypes."""

import numpy as np

from gradwire.protocol.layout import Array

HALF = np.dtype("<u2")


def upper_halves(floats: Array) -> Array:
    """Each float32 as a bfloat16, rounded toward zero. What is not finite stays so."""
    return (floats.view(np.uint32) >> 16).astype(HALF)


def widened(halves: Array) -> Array:
    """Each bfloat16 as a float32."""
    return (halves.astype(np.uint32) << 16).view(np.float32)
