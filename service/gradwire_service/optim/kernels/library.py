"""Loads kernels into this process, from the cache or by compiling them."""

import ctypes
import math
import os
import subprocess
import sys
import threading
from collections.abc import Collection, Iterable
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_64_hexdigest

from gradwire.protocol.errors import PluginFailed
from gradwire.protocol.layout import Array, Indices
from gradwire_service.optim.kernels import cache, machine
from gradwire_service.optim.kernels.abi import Variant, address, numeric_options
from gradwire_service.optim.plugins.importing import IMPORTED
from gradwire_service.optim.plugins.source import is_from_plugin, replayed_code
from gradwire_service.optim.rule import Rule

_SWEEP = [c_int64, *[c_void_p] * 4, c_double, c_double, c_void_p, c_void_p, *[c_int64] * 4]
_REFINE = [c_int64, *[c_void_p] * 7, c_int64, c_int64]
_PASSES: dict[Any, list[Any]] = {
    "sum_of_squares": [c_double, c_void_p, c_int64, c_int64, c_double],
    "sums_of_squares": [c_int64, c_void_p, c_void_p, c_int64, c_double, c_void_p],
    "catch_up": [c_int64, c_void_p, c_void_p, c_double],
    "newton_schulz": [c_int64, c_void_p, c_void_p, c_int64, c_void_p, c_void_p],
}
_FOR_EVERY_RULE = ("sum_of_squares", "sums_of_squares", "catch_up")
_SUMS = {np.dtype(char): Variant("sum_of_squares", (), char) for char in "fd"}
_SPAN_SUMS = {np.dtype(char): Variant("sums_of_squares", (), char) for char in "fd"}
_INT64 = np.dtype(np.int64)
# Getting the GIL back from a busy thread takes milliseconds, so short calls do not release it.
_SHORT_CALL = 1 << 15

_loaded: dict[Variant, tuple[Any, Any]] = {}  # One function that holds the GIL, one that does not.
_compiling = threading.Lock()


def load_kernels(rules: Collection[Rule], *dtypes: DTypeLike) -> None:
    """Blocks until all that these rules need is loaded. Other threads run meanwhile."""
    _load({variant for dtype in dtypes for variant in variants_for(rules, dtype)})


def kernels_loaded(rules: Iterable[Rule], dtype: DTypeLike) -> bool:
    return _loaded.keys() >= variants_for(rules, dtype)


def variants_for(rules: Iterable[Rule], dtype: DTypeLike) -> set[Variant]:
    dtype = np.dtype(dtype)
    parts = [part for rule in rules for part, _ in rule.parts()]
    sweeps = {Variant.of(part, dtype) for part in parts}
    passes = {*_FOR_EVERY_RULE, *(name for part in parts for name in part.passes)}
    refining = {variant for sweep in sweeps if (variant := sweep.refining)}
    return sweeps | refining | {Variant(name, (), dtype.char) for name in passes}


def kernel(variant: Variant, size: int) -> Any:
    """The function to call for `size` values."""
    if variant not in _loaded:
        _load({variant})
    return _loaded[variant][size >= _SHORT_CALL]


def sum_of_squares(values: Array, start: int, stop: int, clip_value: float | None = None) -> float:
    """The sum for `values[start:stop]` clamped to ±clip_value: in float64, the same on any CPU.

    It is not finite if a value is not, or if float64 squares overflow.
    """
    dtype = values.dtype
    if start < 0 or dtype not in _SUMS:
        raise ValueError(f"cannot sum {dtype} values from {start}")
    run = kernel(_SUMS[dtype], stop - start)
    limit = math.inf if clip_value is None else clip_value
    total: float = run(address(values, dtype, stop), start, stop, limit)
    return total


def sums_of_squares(values: Array, spans: Indices, clip_value: float | None = None) -> list[float]:
    """`sum_of_squares` for each row of `spans`: a start and a stop, in rising order from 0."""
    if not (count := len(spans)):
        return []
    dtype, start, stop, sums = values.dtype, spans.item(0), spans.item(-1), (c_double * count)()
    run = kernel(_SPAN_SUMS[dtype], stop - start)
    limit = math.inf if clip_value is None else clip_value
    run(address(values, dtype, stop), address(spans, _INT64, 2 * count), count, limit, sums)
    return sums[:]


def label_of(variant: Variant) -> str:
    """A plug-in is outside the cache's fingerprint, so its label covers all that is compiled."""
    if isinstance(rule := variant.source, str) or not is_from_plugin(rule):
        return variant.label
    compiled = replayed_code(rule).digest, numeric_options(rule)
    return f"{variant.label}_{xxh3_64_hexdigest(repr(compiled).encode())}"


def _load(variants: set[Variant]) -> None:
    cpu = machine.runnable_cpus()[-1]
    for variant in variants - _loaded.keys():
        if code := cache.read(label_of(variant), cpu):
            _link(variant, code, cpu)
    if variants - _loaded.keys():
        with _compiling:
            missing = list(variants - _loaded.keys())
            for variant, code in zip(missing, _compile(missing, cpu), strict=True):
                cache.write(label_of(variant), cpu, code)
                _link(variant, code, cpu)


def _link(variant: Variant, code: bytes, cpu: str) -> None:
    entry = machine.link(code, cpu)
    types = _REFINE if variant.refines else _PASSES.get(variant.source, _SWEEP)
    _loaded[variant] = ctypes.PYFUNCTYPE(*types)(entry), ctypes.CFUNCTYPE(*types)(entry)


def _compile(variants: list[Variant], cpu: str) -> list[bytes]:
    """Compiles in a child process, so that numba's memory and pauses stay out of this one."""
    if not variants:
        return []
    wanted = [
        (label_of(variant._replace(used_slots=())), variant.used_slots) for variant in variants
    ]
    child = subprocess.run(
        [sys.executable, "-P", "-m", "gradwire_service.optim.compile", "--pipe"],
        input=msgspec.msgpack.encode([cache.FINGERPRINT, cpu, IMPORTED, wanted]),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        check=False,
    )
    if child.returncode:
        raise RuntimeError(f"compiling a kernel failed:\n{child.stderr.decode(errors='replace')}")
    if isinstance(codes := msgspec.msgpack.decode(child.stdout, type=list[bytes] | str), str):
        raise PluginFailed(codes)
    return codes
