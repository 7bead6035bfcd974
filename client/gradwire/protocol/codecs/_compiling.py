"""Compiles a codec's loops with numba. It is the client's only file that imports numba."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm  # type: ignore[import-untyped]
import numba

# No fastmath, so no fused or reordered operations. "numpy" divides without checking for zero.
_FLAGS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_types: Any = numba.types


def vector(dtype: str, *, is_written: bool) -> Any:
    """The type of a contiguous vector. One that is not written may be read-only."""
    return _types.Array(getattr(_types, dtype), 1, "C", readonly=not is_written)


def compiled(function: Callable[..., None], *arguments: Any) -> Any:
    """The function as machine code for these argument types, from numba's disk cache if it can be.

    The function may call nothing from another file, since the cache would miss changes to it.
    """
    signature = _types.void(*arguments)
    # The cache is only a saving. No folder may be writable, and a file in it may be damaged.
    with suppress(Exception):
        return numba.njit(signature, cache=True, **_FLAGS)(_renamed(function, signature))
    return numba.njit(signature, **_FLAGS)(function)


def _renamed(function: Callable[..., None], signature: Any) -> Callable[..., None]:
    """A copy whose name, and so whose cache files, no other variant of the function shares.

    numba numbers the variants of one name without a lock. Processes that start together could
    otherwise give two variants one file, and a later one would run the wrong code.
    """
    cpu = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    chosen_cpu = numba.config.CPU_NAME, numba.config.CPU_FEATURES  # type: ignore[attr-defined]
    variant = f"{signature} {_FLAGS} {numba.__version__} {cpu} {chosen_cpu}".encode()
    digest = hashlib.sha256(variant + Path(inspect.getfile(function)).read_bytes()).hexdigest()
    copy = FunctionType(function.__code__, function.__globals__)
    copy.__qualname__ = f"{function.__name__}_{digest[:16]}"
    return copy
