"""The pass that Prodigy makes before its sweep, for the two sums that its estimate needs."""

from typing import Any

import numba
import numpy as np

from gradwire_service.optim.kernels import jit
from gradwire_service.optim.kernels.abi import Memory, Placement, Pointer
from gradwire_service.optim.kernels.jit import cast_all, inline
from gradwire_service.optim.kernels.maths import clamp, local_array
from gradwire_service.optim.kernels.sweep import make_common, sweep_signature
from gradwire_service.optim.rule import Floats, StepInfo
from gradwire_service.optim.rules.prodigy import Prodigy

_LANES = 32  # Each has a sum of its own, so the order of additions suits any vector width.


def measure_progress(dtype: np.dtype[Any]) -> jit.Kernel:
    """Writes the sum of rate ⟨g, p0 - w⟩ and the new ‖s‖₁, over tensors whose rate is not 0.

    It is called as a sweep is, with room for two float64 in place of the deltas.
    """
    zero, common_of = dtype.type(0), make_common(Prodigy)
    coefficients, update = inline(Prodigy.coefficients), inline(Prodigy.update)

    @inline
    def terms(
        own: Floats, common: Floats, memory: Memory, placement: Placement, raw: float, i: int
    ) -> Floats:
        limit, factor, l2, _ = common
        _, _, to_s, to_p0 = placement.slot_shifts
        w, s, p0 = memory.params[i], memory.slots[i + to_s], memory.slots[i + to_p0]
        g = clamp(raw, -limit, limit) * factor + l2 * w
        _, state = update(own, g, w, (zero, zero, s, p0))
        return np.float64(g) * np.float64(p0 - w), np.float64(abs(state[2]))

    def kernel(
        memory_at: Pointer,
        table_at: Pointer,
        options: Pointer,
        rates: Pointer,
        clip_value: float,
        clip_factor: float,
        gradient: Pointer,
        sums: Pointer,
        start: int,
        stop: int,
        mode: int,
        kernel: int,
    ) -> int:
        memory, table = memory_at[0], table_at[0]
        products, norms = local_array(0.0), local_array(0.0)
        progress = s_norm = 0.0
        for index in range(table.segment_count):
            tensor, offset, packed, length = table.segments[index]
            placement = memory.placements[tensor]
            rule, rate = options[placement.part], rates[placement.part]
            if rate == 0:
                continue
            own = cast_all(coefficients(rule, StepInfo(rate, 1, False, (0.0, 0.0))), zero)
            common = cast_all(common_of(rule, rate, clip_value, clip_factor), zero)
            product, in_lanes = 0.0, length // _LANES * _LANES
            if in_lanes:
                for lane in range(_LANES):
                    products[lane] = norms[lane] = 0.0
                for first in range(0, in_lanes, _LANES):
                    for lane in range(_LANES):
                        raw, i = gradient[packed + first + lane], offset + first + lane
                        term, size = terms(own, common, memory, placement, raw, i)
                        products[lane] += term
                        norms[lane] += size
                for lane in range(_LANES):
                    product += products[lane]
                    s_norm += norms[lane]
            for place in range(in_lanes, length):
                raw, i = gradient[packed + place], offset + place
                term, size = terms(own, common, memory, placement, raw, i)
                product += term
                s_norm += size
            progress += rate * product
        sums[0], sums[1] = progress, s_norm
        return 0

    return kernel, sweep_signature(Prodigy, numba.from_dtype(dtype), jit.DOUBLE)
