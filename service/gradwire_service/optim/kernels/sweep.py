"""The one loop behind every rule: clip, decay, `Rule.update`, and then a preview or a change.

Previewing and applying run the same code, so they give the same bits. `mode` is a constant
wherever the inner loop is inlined, which leaves a loop without branches for each mode.
"""

from typing import Any

import numba
import numpy as np

from gradwire_service.optim.kernels import abi, jit
from gradwire_service.optim.kernels.abi import Memory, Placement, Pointer, SegmentTable
from gradwire_service.optim.kernels.jit import cast_all, inline, or_bits
from gradwire_service.optim.kernels.maths import INFINITY, ONE, clamp, flush
from gradwire_service.optim.matrix_rule import MatrixRule
from gradwire_service.optim.rule import Floats, Rule, StepInfo


def make_sweep(rule: type[Rule], used_slots: tuple[bool, ...], dtype: np.dtype[Any]) -> jit.Kernel:
    """A function that runs one mode over a packed range, and says if all stayed finite."""
    zero, drafts = dtype.type(0), issubclass(rule, MatrixRule)
    run, scalar_count = _make_run(rule, used_slots, dtype), len(rule.scalars)
    coefficients, shared, finish = inline(rule.coefficients), make_common(rule), _make_finish(rule)

    def sweep(
        memory_at: Pointer,
        table_at: Pointer,
        options: Pointer,
        rates: Pointer,
        clip_value: float,
        clip_factor: float,
        gradient: Pointer,
        deltas: Pointer,
        start: int,
        stop: int,
        mode: int,
        kernel: int,
    ) -> int:
        memory, table = memory_at[0], table_at[0]
        index = max(_first_segment_from(table, start) - 1, 0)
        end, finite = _first_segment_from(table, stop), True
        while index < end:
            tensor = table.segments[index].tensor
            if memory.placements[tensor].kernel != kernel:
                index += 1
                continue
            part = memory.placements[tensor].part
            at = _step_info(memory, tensor, rates[part], table.sparse[index] != 0, scalar_count)
            own = cast_all(coefficients(options[part], at), zero)
            common = cast_all(shared(options[part], at.lr, clip_value, clip_factor), zero)
            while index < end:  # Reuse the coefficients while the part and step are the same.
                tensor, offset, packed, length = table.segments[index]
                placement = memory.placements[tensor]
                here = _step_info(memory, tensor, at.lr, table.sparse[index] != 0, scalar_count)
                if placement.part != part or not _same(here, at):
                    break
                span = (max(packed, start), min(packed + length, stop), offset - packed)
                arguments = (own, common, memory, placement, gradient, deltas, span)
                if mode == abi.PREVIEW:
                    finite &= run(abi.PREVIEW, *arguments)
                elif mode == abi.APPLY:
                    run(abi.APPLY, *arguments)
                elif mode == abi.APPLY_SENT:
                    run(abi.APPLY_SENT, *arguments)
                elif drafts:
                    run(abi.DRAFT, *arguments)
                index += 1
        if mode in (abi.APPLY, abi.APPLY_SENT):
            finish(memory, table, options, rates, kernel)
        return finite

    real = numba.from_dtype(dtype)
    return sweep, sweep_signature(rule, real, real)


def sweep_signature(rule: type[Rule], real: Any, written: Any) -> Any:
    structs = jit.memory_type(real), jit.SEGMENT_TABLE, jit.options_type(rule), jit.DOUBLES
    arrays = jit.pointer(real), jit.pointer(written)
    return jit.INT(*structs, jit.DOUBLE, jit.DOUBLE, *arrays, *[jit.INT] * 4)


def _make_run(rule: type[Rule], used_slots: tuple[bool, ...], dtype: np.dtype[Any]) -> Any:
    update, drafts, slot_count = inline(rule.update), issubclass(rule, MatrixRule), len(used_slots)
    has_a, has_b, has_c, has_fixed = (*used_slots, *[False] * abi.SLOT_PLACES)[: abi.SLOT_PLACES]
    zero, tiny = dtype.type(0), np.finfo(dtype).smallest_normal

    @inline
    def run(
        mode: int,
        coefficients: Floats,
        common: Floats,
        memory: Memory,
        placement: Placement,
        gradient: Pointer,
        deltas: Pointer,
        span: tuple[int, int, int],
    ) -> bool:
        limit, factor, l2, decay = common
        first, last, shift = span
        only_scaled = (limit == INFINITY) & (l2 == zero)
        params, slots = memory.params, memory.slots
        to_a, to_b, to_c, to_fixed = placement.slot_shifts
        checks = zero
        for packed in range(first, last):
            i = packed + shift
            raw, w = gradient[packed], params[i]
            a = slots[i + to_a] if has_a else zero
            b = slots[i + to_b] if has_b else zero
            c = slots[i + to_c] if has_c else zero
            fixed = slots[i + to_fixed] if has_fixed else zero
            g = raw * factor if only_scaled else clamp(raw, -limit, limit) * factor + l2 * w
            delta, state = update(coefficients, g, w, (a, b, c, fixed)[:slot_count])
            a, b, c = (state + (zero, zero, zero))[:3]  # noqa: RUF005
            if mode == abi.DRAFT:
                deltas[packed] = delta
                continue
            decrease = decay * w - (deltas[packed] if drafts else delta)
            # If the new w would be subnormal, make it zero. This form never gives a delta of -0.0.
            minus_new_w = decrease - w
            delta = (minus_new_w if abs(minus_new_w) < tiny else zero) - decrease
            if mode == abi.PREVIEW:
                deltas[packed] = delta
                check = zero * raw * minus_new_w  # Stays zero while its factors are finite.
                check = check * (a if has_a else ONE) * (b if has_b else ONE)
                checks = or_bits(checks, check * (c if has_c else ONE))
                continue
            params[i] = w + (deltas[packed] if mode == abi.APPLY_SENT else delta)
            if has_a:
                slots[i + to_a] = flush(a, tiny)
            if has_b:
                slots[i + to_b] = flush(b, tiny)
            if has_c:
                slots[i + to_c] = flush(c, tiny)
        return bool(checks == zero)

    return run


def make_common(rule: type[Rule]) -> Any:
    clipped, decays_itself = rule.clipped, rule.decays_itself

    @inline
    def shared(options: Rule, lr: float, clip_value: float, clip_factor: float) -> Floats:
        """The coefficients of what every rule does: limit, factor, L2 and decoupled decay."""
        limit, factor = (clip_value, clip_factor) if clipped else (float(INFINITY), 1.0)
        factor = -factor if options.maximize else factor
        if not options.decoupled_weight_decay:
            return limit, factor, options.weight_decay, 0.0
        return limit, factor, 0.0, 0.0 if decays_itself else lr * options.weight_decay

    return shared


def _make_finish(rule: type[Rule]) -> Any:
    advance, scalar_count = inline(rule.advance), len(rule.scalars)
    tiny = np.finfo(np.float64).smallest_normal

    @inline
    def finish(
        memory: Memory, table: SegmentTable, options: Pointer, rates: Pointer, kernel: int
    ) -> None:
        """Counts the update for each tensor, and stores its new scalars."""
        for place in range(table.tensor_count):
            tensor = table.tensors[place]
            own_kernel, part, _, scalar_places = memory.placements[tensor]
            if own_kernel != kernel:
                continue
            at = _step_info(memory, tensor, rates[part], False, scalar_count)
            scalars = advance(options[part], at)
            for i in range(scalar_count):
                memory.scalars[scalar_places[i]] = flush(scalars[i], tiny)
            memory.steps[tensor] += 1

    return finish


@inline
def _step_info(memory: Memory, tensor: int, lr: float, sparse: bool, scalars: int) -> StepInfo:
    places = memory.placements[tensor].scalar_places
    first = memory.scalars[places[0]] if scalars > 0 else 0.0
    second = memory.scalars[places[1]] if scalars > 1 else 0.0
    return StepInfo(lr, memory.steps[tensor] + 1, sparse, (first, second))


@inline
def _same(a: StepInfo, b: StepInfo) -> bool:
    """Written with `<` and `>` so that `a` equals itself even if it holds a NaN."""
    (a0, a1), (b0, b1) = a.scalars, b.scalars
    differ = (a0 < b0) | (a0 > b0) | (a1 < b1) | (a1 > b1)
    return (a.step == b.step) & (a.sparse == b.sparse) & (not differ)


@inline
def _first_segment_from(table: SegmentTable, position: int) -> int:
    """The first segment that starts at or after a packed position."""
    low, high = 0, table.segment_count
    while low < high:
        middle = (low + high) >> 1
        if table.segments[middle].start < position:
            low = middle + 1
        else:
            high = middle
    return low
