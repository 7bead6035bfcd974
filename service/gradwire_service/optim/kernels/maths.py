"""Arithmetic for kernels: plain Python, using only operations that every CPU rounds alike."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These are float32, so that they do not widen a float32 expression as a literal would.
ZERO, ONE, INFINITY = cast(list[float], list(np.array([0, 1, np.inf], np.float32)))

_LARGEST_EXPONENT = 9e18  # Fits an int64, yet takes any base except 1 to zero or infinity.

LOCAL_LENGTH = 64

HELPERS: list[Callable[..., Any]] = []


def helper(function: _Function) -> _Function:
    """Lets kernels call this function."""
    HELPERS.append(function)
    return function


def like(number: float, example: float) -> float:
    """The number in the example's type. `jit.py` has the compiled form of this and the next."""
    return type(example)(number)


def local_array(example: float) -> Any:
    """Room for `LOCAL_LENGTH` numbers of the example's type, until the calling function returns."""
    return np.empty(LOCAL_LENGTH, type(example))


@helper
def ratio(numerator: float, denominator: float) -> float:
    """The quotient, or 0 where the denominator is 0 or has underflowed to it."""
    return numerator / denominator if denominator != ZERO else ZERO


@helper
def larger(a: float, b: float) -> float:
    return a if a > b else b


@helper
def at_least(x: float, least: float) -> float:
    """Unlike `larger`, this keeps a NaN in x."""
    return least if x < least else x


@helper
def clamp(x: float, low: float, high: float) -> float:
    x = low if x < low else x
    return high if x > high else x


@helper
def sign(x: float) -> float:
    return ONE if x > ZERO else -ONE if x < ZERO else ZERO


@helper
def lerp(start: float, end: float, weight: float) -> float:
    return start + weight * (end - start)


@helper
def flush(x: float, smallest_normal: float) -> float:
    """Subnormal numbers slow every operation that reads them, so none is stored."""
    return ZERO if abs(x) < smallest_normal else x


@helper
def power(base: float, exponent: float) -> float:
    """`base ** exponent` for both >= 0, by squares and roots, as libm's pow varies by platform."""
    whole = int(clamp(exponent, 0.0, _LARGEST_EXPONENT))
    fraction = exponent - whole
    result, square, root = 1.0, base, base
    while whole > 0:
        if whole & 1:
            result *= square
        square *= square
        whole >>= 1
    while 0 < fraction < 1 and root != 1:
        root = math.sqrt(root)
        fraction *= 2
        if fraction >= 1:
            result *= root
            fraction -= 1
    return result
