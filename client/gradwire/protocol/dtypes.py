"""Looks up dtypes by name, including the narrow floats that NumPy lacks, such as bfloat16."""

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
