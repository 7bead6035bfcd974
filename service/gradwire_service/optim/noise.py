"""The Gaussian mechanism: its noise, and the privacy that its releases spend."""

import functools
import math
import ssl

import numpy as np

from gradwire.protocol.layout import Array

_SLAB = 1 << 14


def add_noise(values: Array, deviation: float) -> None:
    """In place, and in float64 until the sum is rounded. A replay needs the result recorded."""
    with np.errstate(over="ignore"):  # The caller looks for what is not finite.
        for start in range(0, len(values), _SLAB):
            slab = values[start : start + _SLAB]
            slab[...] = slab + deviation * standard_normal(len(slab))


def standard_normal(size: int) -> Array:
    """By Marsaglia's polar method, from OpenSSL's generator, which the system seeds.

    NumPy's own would not do. A worker that knows some of the noise could work out its state.
    """
    pairs = size * 2 // 3 + 16  # Those outside the unit circle are lost, so this is a few to spare.
    points = np.frombuffer(ssl.RAND_bytes(16 * pairs), np.int64).reshape(2, pairs) * 2.0**-63
    squares = points[0] ** 2 + points[1] ** 2
    inside = np.flatnonzero((squares > 0) & (squares < 1))
    squares = squares.take(inside)
    drawn = (points.take(inside, axis=1) * np.sqrt(-2 * np.log(squares) / squares)).ravel()
    return drawn[:size] if len(drawn) >= size else standard_normal(size)


@functools.lru_cache(maxsize=1024)
def epsilon_of(cost: float, delta: float) -> float:
    """The least epsilon, for releases whose (sensitivity / deviation)² add up to `cost`.

    Together they are exactly one Gaussian release (Dong, Roth and Su 2019), whose delta has a
    closed form (Balle and Wang 2018).
    """
    if not (mu := math.sqrt(cost)) or _delta_at(0.0, mu) <= delta:
        return 0.0
    low, high = 0.0, cost / 2 + mu * math.sqrt(-2 * math.log(delta))
    while high - low > 1e-10 * high:
        middle = (low + high) / 2
        low, high = (middle, high) if _delta_at(middle, mu) > delta else (low, middle)
    return high


def _delta_at(epsilon: float, mu: float) -> float:
    """Φ(a) - exp(epsilon) Φ(-b), written so that nothing overflows."""
    a, b = mu / 2 - epsilon / mu, mu / 2 + epsilon / mu
    if b < 37:
        tail = math.erfc(b / math.sqrt(2)) * math.exp(b * b / 2) / 2
    else:  # A lower bound, so that delta is never too small.
        tail = 1 / (b + 1 / b) / math.sqrt(2 * math.pi)
    return math.erfc(-a / math.sqrt(2)) / 2 - math.exp(-a * a / 2) * tail
