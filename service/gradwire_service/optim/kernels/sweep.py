"""The one loop behind every rule: clip, decay, `Rule.update`, and then a preview or a change.

Previewing and applying run the same lines, so they give the same bits. `mode` is a constant
wherever the inner loop is inlined, which leaves a loop without branches for each mode.
"""

from typing import Any

import numba
import numpy as np

from gradwire_service.optim.kernels import jit
from gradwire_service.optim.kernels.abi import (
    APPLY,
    APPLY_SENT,
    DRAFT,
    MAX_SLOTS,
    PREVIEW,
    Covered,
    Memory,
    Placement,
    Pointer,
)
from gradwire_service.optim.kernels.jit import cast_all, inline, or_bits
from gradwire_service.optim.kernels.maths import INFINITY, ONE, clamp, flush
from gradwire_service.optim.rule import Floats, Rule, Tick


def make_sweep(rule: type[Rule], used_slots: tuple[bool, ...], dtype: np.dtype[Any]) -> jit.Kernel:
    """A function that runs one mode over a packed range, and says if all stayed finite."""
    zero, drafts = dtype.type(0), not rule.elementwise
    run, tick = _make_run(rule, used_slots, dtype), _make_tick(rule)
    coefficients, shared, finish = inline(rule.coefficients), _make_shared(rule), _make_finish(rule)

    def sweep(
        memory_at: Pointer,
        covered_at: Pointer,
        options: Pointer,
        rates: Pointer,
        clip_value: float,
        clip_factor: float,
        gradient: Pointer,
        stream: Pointer,
        start: int,
        stop: int,
        mode: int,
        kernel: int,
    ) -> int:
        memory, covered = memory_at[0], covered_at[0]
        line, end = _lines_from(covered, start) - 1, _lines_from(covered, stop)
        line, finite = max(line, 0), True
        while line < end:
            tensor = covered.segments[line].tensor
            if memory.placements[tensor].kernel != kernel:
                line += 1
                continue
            part = memory.placements[tensor].part
            at = tick(memory, tensor, rates[part], covered.sparse[line] != 0)
            own = cast_all(coefficients(options[part], at), zero)
            common = cast_all(shared(options[part], at.lr, clip_value, clip_factor), zero)
            while line < end:  # Rows, and tensors in step with each other, share coefficients.
                tensor, offset, packed, length = covered.segments[line]
                placement = memory.placements[tensor]
                here = tick(memory, tensor, at.lr, covered.sparse[line] != 0)
                if placement.part != part or not _same(here, at):
                    break
                span = (max(packed, start), min(packed + length, stop), offset - packed)
                arguments = (own, common, memory, placement, gradient, stream, span)
                if mode == PREVIEW:
                    finite &= run(PREVIEW, *arguments)
                elif mode == APPLY:
                    run(APPLY, *arguments)
                elif mode == APPLY_SENT:
                    run(APPLY_SENT, *arguments)
                elif drafts:
                    run(DRAFT, *arguments)
                line += 1
        if mode in (APPLY, APPLY_SENT):
            finish(memory, covered, options, rates, kernel)
        return finite

    real = numba.from_dtype(dtype)
    records = jit.memory_type(real), jit.COVERED, jit.options_type(rule), jit.DOUBLES
    values = jit.pointer(real)
    return sweep, jit.INT(*records, jit.DOUBLE, jit.DOUBLE, values, values, *[jit.INT] * 4)


def _make_run(rule: type[Rule], used_slots: tuple[bool, ...], dtype: np.dtype[Any]) -> Any:
    update, drafts, slot_count = inline(rule.update), not rule.elementwise, len(used_slots)
    has_a, has_b, has_c = (*used_slots, *[False] * MAX_SLOTS)[:MAX_SLOTS]
    zero, tiny = dtype.type(0), np.finfo(dtype).smallest_normal

    @inline
    def run(
        mode: int,
        coefficients: Floats,
        common: Floats,
        memory: Memory,
        placement: Placement,
        gradient: Pointer,
        stream: Pointer,
        span: tuple[int, int, int],
    ) -> bool:
        limit, factor, l2, decay = common
        first, last, shift = span
        plain = (limit == INFINITY) & (l2 == zero)
        params, moments = memory.params, memory.moments
        to_a, to_b, to_c = placement.slot_shifts
        seen = zero
        for packed in range(first, last):
            i = packed + shift
            raw, w = gradient[packed], params[i]
            a = moments[i + to_a] if has_a else zero
            b = moments[i + to_b] if has_b else zero
            c = moments[i + to_c] if has_c else zero
            g = raw * factor if plain else clamp(raw, -limit, limit) * factor + l2 * w
            delta, state = update(coefficients, g, w, (a, b, c)[:slot_count])
            a, b, c = (state + (zero, zero, zero))[:3]  # noqa: RUF005
            if mode == DRAFT:
                stream[packed] = delta
                continue
            fall = decay * w - (stream[packed] if drafts else delta)
            # Land on zero, not on a subnormal. Written so, a delta of zero is never -0.0.
            overshoot = fall - w
            delta = (overshoot if abs(overshoot) < tiny else zero) - fall
            if mode == PREVIEW:
                stream[packed] = delta
                probe = zero * raw * overshoot  # Stays zero while its factors are finite.
                probe = probe * (a if has_a else ONE) * (b if has_b else ONE)
                seen = or_bits(seen, probe * (c if has_c else ONE))
                continue
            params[i] = w + (stream[packed] if mode == APPLY_SENT else delta)
            if has_a:
                moments[i + to_a] = flush(a, tiny)
            if has_b:
                moments[i + to_b] = flush(b, tiny)
            if has_c:
                moments[i + to_c] = flush(c, tiny)
        return bool(seen == zero)

    return run


def _make_shared(rule: type[Rule]) -> Any:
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


def _make_tick(rule: type[Rule]) -> Any:
    scalar_count = len(rule.scalars)

    @inline
    def tick(memory: Memory, tensor: int, lr: float, sparse: bool) -> Tick:
        first, second = memory.placements[tensor].scalar_places
        scalars = (
            memory.scalars[first] if scalar_count > 0 else 0.0,
            memory.scalars[second] if scalar_count > 1 else 0.0,
        )
        return Tick(lr, memory.steps[tensor] + 1, sparse, scalars)

    return tick


def _make_finish(rule: type[Rule]) -> Any:
    tick, advance, scalar_count = _make_tick(rule), inline(rule.advance), len(rule.scalars)
    tiny = np.finfo(np.float64).smallest_normal

    @inline
    def finish(
        memory: Memory, covered: Covered, options: Pointer, rates: Pointer, kernel: int
    ) -> None:
        """Counts the update, and moves the scalars on."""
        for place in range(covered.tensor_count):
            tensor = covered.tensors[place]
            own_kernel, part, _, scalar_places = memory.placements[tensor]
            if own_kernel != kernel:
                continue
            if scalar_count > 0:
                scalars = advance(options[part], tick(memory, tensor, rates[part], False))
                memory.scalars[scalar_places[0]] = flush(scalars[0], tiny)
                if scalar_count > 1:
                    memory.scalars[scalar_places[1]] = flush(scalars[-1], tiny)
            memory.steps[tensor] += 1

    return finish


@inline
def _same(a: Tick, b: Tick) -> bool:
    """Written with `<` and `>` so that a tick equals itself even if it holds a NaN."""
    (a0, a1), (b0, b1) = a.scalars, b.scalars
    differ = (a0 < b0) | (a0 > b0) | (a1 < b1) | (a1 > b1)
    return (a.step == b.step) & (a.sparse == b.sparse) & (not differ)


@inline
def _lines_from(covered: Covered, position: int) -> int:
    """The first segment that starts at or after a packed position."""
    low, high = 0, covered.segment_count
    while low < high:
        middle = (low + high) >> 1
        if covered.segments[middle].start < position:
            low = middle + 1
        else:
            high = middle
    return low
