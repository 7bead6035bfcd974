"""Sums for kernels, each in one fixed order. Replay repeats them, so no order may ever change."""

import math
from typing import Any

import numpy as np

from gradwire_service.optim.kernels.maths import ZERO, clamp, helper, like, local_array

Values = Any  # A pointer in a kernel, or a flat array in Python.

_LANES = 32
_BLOCK = 64 * _LANES
_LONGEST_RUN = 128


@helper
def sum_of_squares(values: Values, start: int, stop: int, limit: float) -> float:
    """Of values clamped to ±limit. The order suits any vector width: lanes, blocks, then Kahan."""
    lanes = local_array(0.0)
    total = lost = 0.0
    while start < stop:
        end = min(start + _BLOCK, stop)
        in_lanes = end - start >= _LANES
        if in_lanes:
            for lane in range(_LANES):
                lanes[lane] = 0.0
        while start + _LANES <= end:
            for lane in range(_LANES):
                lanes[lane] += _wide_square(values[start + lane], limit)
            start += _LANES
        block = -lost
        for i in range(start, end):
            block += _wide_square(values[i], limit)
        if in_lanes:
            for lane in range(_LANES):
                block += lanes[lane]
        lost = (total + block - total) - block
        total += block
        start = end
    return total


@helper
def rms(values: Values, size: int) -> float:
    return math.sqrt(sum_of_squares(values, 0, size, like(math.inf, values[0])) / size)


@helper
def pairwise_sum(values: Values, start: int, count: int, stride: int, squared: bool) -> float:
    """The sum of values or of their squares, in their own type and with the bits of NumPy's `sum`.

    NumPy halves a range until it is short. Kernels cannot recurse, so each open split keeps the
    length of its right half and then, once that half has begun, the sum of its left one.
    """
    if count <= _LONGEST_RUN:
        return _run_sum(values, start, count, stride, squared)
    right_lengths, left_sums, depth = local_array(0.0), local_array(0.0), 0
    while True:
        while count > _LONGEST_RUN:
            half = count // 16 * 8
            right_lengths[depth] = count - half
            count, depth = half, depth + 1
        total = _run_sum(values, start, count, stride, squared)
        start += count * stride
        while depth and not right_lengths[depth - 1]:
            depth -= 1
            total += like(left_sums[depth], total)
        if not depth:
            return total
        count = int(right_lengths[depth - 1])
        left_sums[depth - 1], right_lengths[depth - 1] = total, 0


@helper
def _run_sum(values: Values, start: int, count: int, stride: int, squared: bool) -> float:
    """Adds in eight lanes, joins those as a tree, then adds what is left over."""
    total, in_lanes = like(ZERO, values[start]), count // 8 * 8
    if in_lanes:
        lanes = local_array(total)
        for lane in range(8):
            lanes[lane] = total
        for first in range(0, in_lanes, 8):
            for lane in range(8):
                x = values[start + (first + lane) * stride]
                lanes[lane] += x * x if squared else x
        total = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3])
        total += (lanes[4] + lanes[5]) + (lanes[6] + lanes[7])
    for i in range(in_lanes, count):
        x = values[start + i * stride]
        total += x * x if squared else x
    return total


@helper
def _wide_square(x: float, limit: float) -> float:
    clamped = np.float64(clamp(x, -limit, limit) + x * ZERO)  # x * 0 makes infinity a NaN.
    return clamped * clamped
