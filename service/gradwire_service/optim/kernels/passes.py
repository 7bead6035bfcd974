"""The kernels that belong to no rule."""

from typing import Any

import numba
import numpy as np

from gradwire_service.optim.kernels import jit
from gradwire_service.optim.kernels.abi import EmaArrays, Pointer
from gradwire_service.optim.kernels.jit import inline, stack_doubles
from gradwire_service.optim.kernels.maths import ZERO, clamp, flush, power

_LANES = 32
_BLOCK = 64 * _LANES


def sum_of_squares(dtype: np.dtype[Any]) -> jit.Kernel:
    """Sums in a fixed order that suits any vector width: lanes, blocks, then Kahan's sum."""
    real = dtype.type

    @inline
    def square(x: float, limit: float) -> float:
        clamped = np.float64(clamp(x, -limit, limit) + x * ZERO)  # x * 0 makes infinity a NaN.
        return clamped * clamped

    def kernel(values: Pointer, start: int, stop: int, clip_value: float) -> float:
        limit, lanes = real(clip_value), stack_doubles(_LANES)
        total = lost = 0.0
        while start < stop:
            end = min(start + _BLOCK, stop)
            for lane in range(_LANES):
                lanes[lane] = 0.0
            while start + _LANES <= end:
                for lane in range(_LANES):
                    lanes[lane] += square(values[start + lane], limit)
                start += _LANES
            block = -lost
            for i in range(start, end):
                block += square(values[i], limit)
            for lane in range(_LANES):
                block += lanes[lane]
            lost = (total + block - total) - block
            total += block
            start = end
        return total

    return kernel, jit.DOUBLE(jit.pointer(numba.from_dtype(dtype)), jit.INT, jit.INT, jit.DOUBLE)


def catch_up(dtype: np.dtype[Any]) -> jit.Kernel:
    """Brings the moving average of a selection up to date; see `ema.py`."""
    real, tiny = dtype.type, np.finfo(dtype).smallest_normal

    @inline
    def blend(averages: EmaArrays, start: int, stop: int, decay: float, missed: int) -> None:
        weight = real(1 - power(decay, missed))
        for i in range(start, stop):
            average = averages.values[i]
            moved = average + (weight * averages.params[i] - weight * average)
            averages.values[i] = flush(moved, tiny)

    def kernel(averages_at: Pointer, table_at: Pointer, decay: float) -> int:
        averages, table = averages_at[0], table_at[0]
        for index in range(table.segment_count):
            tensor, offset, _, length = table.segments[index]
            if length == 0:
                continue
            age, row = averages.ages[tensor], averages.first_rows[tensor]
            if table.sparse[index]:
                row += (offset - averages.offsets[tensor]) // length
                blend(averages, offset, offset + length, decay, age - averages.marks[row])
                averages.marks[row] = age
                continue
            end = averages.first_rows[tensor + 1]
            width = length // (end - row)
            while row < end:  # Blend rows with equal marks, usually all, in one call.
                start, mark = offset, averages.marks[row]
                while row < end and averages.marks[row] == mark:
                    if mark:
                        averages.marks[row] = 0
                    row += 1
                    offset += width
                blend(averages, start, offset, decay, age - mark)
            averages.ages[tensor] = 0
        return 0

    return kernel, jit.INT(
        jit.ema_arrays_type(numba.from_dtype(dtype)), jit.SEGMENT_TABLE, jit.DOUBLE
    )
