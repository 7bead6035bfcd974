"""The loop that takes a `CompiledMatrixRule` over the drafts of all its tensors."""

from typing import Any

import numba
import numpy as np

from gradwire_service.optim.kernels import abi, jit
from gradwire_service.optim.kernels.abi import Pointer
from gradwire_service.optim.kernels.jit import inline, or_bits, shifted
from gradwire_service.optim.kernels.maths import flush
from gradwire_service.optim.matrix_rule import CompiledMatrixRule, FlatDraft


def make_refine(rule: type[CompiledMatrixRule], dtype: np.dtype[Any]) -> jit.Kernel:
    """A function that does the `work` asked for, and says if the new summaries are finite."""
    summarise, refine = inline(rule.summarise_flat), inline(rule.refine_flat)
    real, zero, limits = dtype.type, dtype.type(0), np.finfo(dtype)
    epsilon, tiny = float(limits.eps), float(limits.smallest_normal)

    @inline
    def store(new: Pointer, held: Pointer, size: int) -> None:
        for i in range(size):
            held[i] = flush(new[i], real(tiny))

    @inline
    def is_finite(values: Pointer, size: int) -> bool:
        checks = zero
        for i in range(size):
            checks = or_bits(checks, zero * values[i])
        return bool(checks == zero)

    def kernel(
        memory_at: Pointer,
        table_at: Pointer,
        options: Pointer,
        rates: Pointer,
        geometries: Pointer,
        deltas: Pointer,
        scratch: Pointer,
        work: int,
        kernel: int,
    ) -> int:
        memory, table, finite = memory_at[0], table_at[0], True
        for index in range(table.segment_count):
            tensor, offset, packed, size = table.segments[index]
            placement = memory.placements[tensor]
            if placement.kernel != kernel or size == 0:
                continue
            shape, starts, sizes = geometries[tensor]
            old = shifted(memory.slots, starts[0]), shifted(memory.slots, starts[1])
            new = scratch, shifted(scratch, sizes[0])
            lr, step = rates[placement.part], memory.steps[tensor] + 1
            values, params = shifted(deltas, packed), shifted(memory.params, offset)
            draft = FlatDraft(lr, step, shape, size, values, params, new, epsilon, tiny)
            summarise(options[placement.part], draft, old)
            if work & abi.STORE_SUMMARIES:
                store(new[0], old[0], sizes[0])
                store(new[1], old[1], sizes[1])
            else:
                finite &= is_finite(scratch, sizes[0] + sizes[1])
            if work & abi.REFINE:
                refine(options[placement.part], draft)
        return finite

    numbers = numba.from_dtype(dtype)
    structs = jit.memory_type(numbers), jit.SEGMENT_TABLE, jit.options_type(rule), jit.DOUBLES
    values = jit.pointer(numbers)
    return kernel, jit.INT(*structs, jit.GEOMETRIES, values, values, jit.INT, jit.INT)
