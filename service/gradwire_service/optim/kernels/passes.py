"""The kernels that belong to no rule."""

from typing import Any

import numba
import numpy as np

from gradwire_service.optim.kernels import jit, sums
from gradwire_service.optim.kernels.abi import EmaArrays, Pointer
from gradwire_service.optim.kernels.jit import inline
from gradwire_service.optim.kernels.maths import flush, power
from gradwire_service.optim.kernels.newton_schulz import newton_schulz
from gradwire_service.optim.kernels.progress import measure_progress

__all__ = ["catch_up", "measure_progress", "newton_schulz", "sum_of_squares", "sums_of_squares"]


def sum_of_squares(dtype: np.dtype[Any]) -> jit.Kernel:
    real = dtype.type

    def kernel(values: Pointer, start: int, stop: int, clip_value: float) -> float:
        return sums.sum_of_squares(values, start, stop, real(clip_value))

    return kernel, jit.DOUBLE(jit.pointer(numba.from_dtype(dtype)), jit.INT, jit.INT, jit.DOUBLE)


def sums_of_squares(dtype: np.dtype[Any]) -> jit.Kernel:
    """One sum for each of `count` spans, which are pairs of a start and a stop."""
    real = dtype.type

    def kernel(values: Pointer, spans: Pointer, count: int, clip_value: float, out: Pointer) -> int:
        for i in range(count):
            out[i] = sums.sum_of_squares(values, spans[2 * i], spans[2 * i + 1], real(clip_value))
        return 0

    arrays = jit.pointer(numba.from_dtype(dtype)), jit.pointer(jit.INT)
    return kernel, jit.INT(*arrays, jit.INT, jit.DOUBLE, jit.DOUBLES)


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
