"""Our own kernels, compiled by numba in the process that runs them.

They are closures, which numba's cache does not find again in a new process.
"""

import ctypes
import functools
from typing import Any

import numba
import numpy as np

from gradwire_service.optim.kernels import jit, library
from gradwire_service.optim.kernels.abi import Variant
from gradwire_service.optim.kernels.sweep import make_sweep


def kernel(variant: Variant, size: int) -> Any:
    """Stands in for `library.kernel`."""
    return ctypes.CFUNCTYPE(*library._SWEEP)(_compiled(variant).address)


@functools.cache
def _compiled(variant: Variant) -> Any:
    function, signature = make_sweep(variant.source, variant.used_slots, np.dtype(variant.dtype))
    return numba.cfunc(signature, **jit.FLAGS)(function)
