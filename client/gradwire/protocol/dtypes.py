"""NumPy's types and the narrow floats that it lacks."""

from functools import cache
from typing import Any

import numpy as np


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # Takes about a second, and most programs never meet these types.

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype
