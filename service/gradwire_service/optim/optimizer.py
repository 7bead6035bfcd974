"""The parameters and the rules' state, and updates that are previewed before they are applied."""

import math
from collections.abc import Mapping, Sequence
from typing import Final

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Indices, Layout, Selection, Shape
from gradwire_service.optim.box import Box
from gradwire_service.optim.compatibility import check_shared_options
from gradwire_service.optim.distance import Distance
from gradwire_service.optim.drafts import Refiner
from gradwire_service.optim.ema import Ema
from gradwire_service.optim.kernels import abi
from gradwire_service.optim.kernels.abi import CStruct, Variant, address
from gradwire_service.optim.kernels.library import kernel
from gradwire_service.optim.matrix_rule import MatrixRule
from gradwire_service.optim.plan import Plan, RuleParts, Solution, segment_table
from gradwire_service.optim.rule import Rule
from gradwire_service.optim.rules.prodigy import Prodigy
from gradwire_service.optim.slot_arrays import (
    SlotArrays,
    aligned_zeros,
    summary_shapes,
    tensor_view,
)

_NO_SOLUTION = Solution({}, None)


class Optimizer:
    """An update is `plan`, `solve`, `preview`, then `apply`, which matches the preview's bits.

    The first three change nothing, and several threads may be in them at once.
    """

    def __init__(
        self, layout: Layout, rules: Sequence[Rule], group_of: Indices, ema: float | None
    ) -> None:
        """`group_of[tensor]` indexes `rules`. The parameters are zeros until `replace_params`."""
        self.layout = layout
        self.params: Final = aligned_zeros(layout.size, layout.dtype)  # Kernels hold its address.
        self._all_segments = segment_table(layout.everything)
        self._ema: Ema | None = None
        self._assign(rules, group_of)
        self._lay_out(None)
        self._set_ema(ema)

    def reconfigure(self, rules: Sequence[Rule], group_of: Indices, ema: float | None) -> None:
        """Keeps the slots that the old and new rules share, and initialises the others."""
        before = self._structure
        self._assign(rules, group_of)
        if self._structure != before:
            self._lay_out(self._slots)
        self._set_ema(ema)

    def replace_params(self, values: Array) -> None:
        """Keeps the moments. Averages, and other points, restart where a value changes."""
        self._slots.move_points(values)
        if self._ema:
            self._ema.move(values)
        self.params[:] = values

    def move_to(self, point: Array) -> None:
        """For a move that no rule made. The moments stay as they are."""
        if self._ema:
            self._ema.before_move()
        self._slots.move_points(point)
        self.params[:] = point

    def confine(self, box: Box) -> None:
        """Keeps the rules' own points inside, or one could run on while the parameters stand."""
        self._slots.confine_points(box)

    def plan(
        self,
        selection: Selection,
        *,
        rules: Sequence[Rule],
        rates: Sequence[float],
        clip_value: float | None,
        clip_factor: float,
    ) -> Plan:
        """`rules` may differ from the configured ones in their options; `rates` replace `lr`."""
        parts = self._parts if list(rules) == self._rules else self._overridden(rules)
        for tensor in sorted(selection.rows):
            if not (rule := self._rule_of(tensor)).elementwise:
                name = quoted(self.layout.name_of(tensor))
                raise Invalid(f"{rule.name} cannot take sparse rows: send {name} whole.")
        segments = self._all_segments if selection.is_everything else segment_table(selection)
        limit = math.inf if clip_value is None else clip_value
        packed = parts.options, parts.rates(rates)
        by_range = not (self._refiner or self._distance)
        return Plan(selection, by_range, segments, parts, *packed, limit, clip_factor, self._memory)

    def solve(self, plan: Plan, gradient: Array, extras: Mapping[str, Array]) -> Solution:
        """Does what is done only once. Record its arrays, and give them to `preview` and `apply`.

        `extras` holds an array for each of the rules' `extras`, which has passed its `check`.
        """
        solution = _NO_SOLUTION
        if self._refiner and self._refiner.solves:
            drafts = buffers.empty(plan.selection.size, self.layout.dtype)
            self._sweep(plan, abi.DRAFT, gradient, drafts, 0, drafts.size)
            solution = self._refiner.solve(plan, drafts, extras)
        if self._distance:
            self._check(plan, 0, plan.selection.size)
            estimate = self._distance.estimate(plan, gradient)
            solution = solution._replace(arrays={**solution.arrays, **estimate})
        return solution

    def preview(
        self,
        plan: Plan,
        gradient: Array,
        delta: Array,
        start: int,
        stop: int,
        recorded: Mapping[str, Array] = {},
    ) -> bool:
        """Writes `delta[start:stop]`, and says whether it, the state and params would be finite."""
        finite = True
        if not plan.elementwise and (start, stop) != (0, plan.selection.size):
            raise ValueError("these rules can only be previewed whole")
        if self._refiner:
            finite = self._refine(self._refiner, plan, gradient, delta, recorded, abi.REFINE)
        if self._distance:
            finite &= self._distance.is_finite(recorded)
            plan = self._distance.scaled(plan, recorded)
        return self._sweep(plan, abi.PREVIEW, gradient, delta, start, stop) and finite

    def apply(
        self,
        plan: Plan,
        gradient: Array,
        recorded: Mapping[str, Array] = {},
        sent: Array | None = None,
    ) -> None:
        """Makes the previewed change. With `sent`, the parameters move by that instead.

        Passing the previewed delta as `sent` gives the same bits, and saves working it out again.
        """
        size, deltas = plan.selection.size, gradient  # An elementwise APPLY reads no deltas.
        if (refiner := self._refiner) and (sent is None or refiner.summarises):
            deltas = buffers.empty(size, self.layout.dtype)
            work = abi.STORE_SUMMARIES | (abi.REFINE if sent is None else 0)
            self._refine(refiner, plan, gradient, deltas, recorded, work)
        if refiner:
            refiner.store_recorded(plan, recorded)
        if self._distance:
            plan = self._distance.scaled(plan, recorded)
            self._distance.store(recorded)
        if self._ema:
            self._ema.before_update(plan)
        if sent is None:
            self._sweep(plan, abi.APPLY, gradient, deltas, 0, size)
        else:
            self._sweep(plan, abi.APPLY_SENT, gradient, sent, 0, size)

    def eval_params(self) -> Array:
        """A copy of the point to evaluate or ship, which may not be the one that is trained."""
        if self._ema:
            return self._ema.read()
        point = self.params.copy()
        for tensor in range(len(self.layout)):
            if (rule := self._rule_of(tensor)).eval_point:
                w = tensor_view(self.layout, point, tensor)
                state = [self._slots.view(slot.name, tensor) for slot in rule.slots]
                w[...] = rule.eval_point(w, *state)
        return point

    def arrays(self) -> dict[str, Array]:
        """All state apart from `params`, as flat arrays that may be written."""
        return self._slots.arrays | (self._ema.arrays() if self._ema else {})

    def named_arrays(self) -> dict[str, Array]:
        """The same memory, as "slot/tensor" and in torch's shapes."""
        return self._slots.named_arrays() | (self._ema.named_arrays() if self._ema else {})

    def _assign(self, rules: Sequence[Rule], group_of: Indices) -> None:
        self._rules, self._parts = list(rules), RuleParts(rules)
        grouped = zip(group_of.tolist(), self.layout.shapes, strict=True)
        self._part_of: list[int] = [
            self._parts.firsts[group] + rules[group].part_for(shape) for group, shape in grouped
        ]
        self._used_parts = list(dict.fromkeys(self._part_of))
        self._whole_shapes: list[tuple[int, Shape]] = []  # Each once, with its matrix rule's part.
        if not all(rule.elementwise for rule in rules):
            served = dict.fromkeys(zip(self._part_of, self.layout.shapes, strict=True))
            self._whole_shapes = [s for s in served if not self._parts.rules[s[0]].elementwise]
        self._summary_shapes = self._summary_shapes_for(self._parts)
        # While this stays the same, so do the kernels and the places of their state.
        kinds = [(type(rule), rule.slots) for rule in self._parts.rules]
        self._structure = self._part_of, kinds, self._summary_shapes

    def _summary_shapes_for(self, parts: RuleParts) -> list[dict[str, Shape]]:
        return [summary_shapes(parts.rules[part], shape) for part, shape in self._whole_shapes]

    def _lay_out(self, old: SlotArrays | None) -> None:
        by_tensor = [self._parts.rules[part] for part in self._part_of]
        self._slots = SlotArrays(self.layout, by_tensor, self.params)
        if old and old.is_laid_out_as(self._slots):
            self._slots = old
        else:
            self._slots.start_from(old)
        self._place()
        used = {part: self._parts.rules[part] for part in self._used_parts}
        sharing = [part for part, rule in used.items() if isinstance(rule, Prodigy)]
        self._distance = Distance(self.layout, sharing, self._slots) if sharing else None
        self._refiner = None
        if any(isinstance(rule, MatrixRule) for rule in used.values()):
            assignment = self._parts.rules, self._part_of, self._variants
            self._refiner = Refiner(self.layout, *assignment, self._slots, self.params)

    def _set_ema(self, decay: float | None) -> None:
        if decay is None:
            self._ema = None
        elif self._ema:
            self._ema.set_decay(decay)
        else:
            self._ema = Ema(self.layout, self.params, decay)

    def _place(self) -> None:
        """Builds the table of each tensor's kernel, part and place in the slot arrays."""
        state, rules = self._slots, self._parts.rules
        variants = [Variant.of(rule, self.layout.dtype) for rule in rules]
        used, part_of = self._used_parts, np.array(self._part_of)
        self._variants = list(dict.fromkeys(variants[part] for part in used))
        table = np.zeros((len(self.layout), 2 + abi.SLOT_PLACES + abi.MAX_SCALARS), np.int64)
        slots, scalars = table[:, 2 : 2 + abi.SLOT_PLACES], table[:, 2 + abi.SLOT_PLACES :]
        for part in used:
            tensors = np.flatnonzero(part_of == part)
            table[tensors, :2] = self._variants.index(variants[part]), part
            for columns, kept in (slots, rules[part].slots), (scalars, rules[part].scalars):
                for column, slot in enumerate(kept):
                    columns[tensors, column] = state.starts_of(slot.name, tensors.tolist())
        slots -= self.layout.offsets[:, None]
        memory = abi.Memory(self.params, state.values, state.scalars, state.steps, table)
        self._memory = CStruct(memory)

    def _rule_of(self, tensor: int) -> Rule:
        return self._parts.rules[self._part_of[tensor]]

    def _overridden(self, rules: Sequence[Rule]) -> RuleParts:
        parts = RuleParts(rules)
        for new, old in zip(parts.rules, self._parts.rules, strict=True):
            if type(new) is not type(old):
                raise Invalid(f"One step cannot change {old.name} to {new.name}: use PATCH.")
            for wanted, held in zip(new.slots, old.slots, strict=True):
                if wanted.used and not held.used:
                    raise Invalid(
                        f"This step's options need {wanted.name}, which the session's {old.name} "
                        "does not keep: set them with PATCH first."
                    )
        if self._summary_shapes_for(parts) != self._summary_shapes:
            raise Invalid("This step's options need state of other shapes: set them with PATCH.")
        if self._distance:
            check_shared_options([parts.rules[part] for part in self._used_parts])
        return parts

    def _sweep(
        self, plan: Plan, mode: int, gradient: Array, deltas: Array, start: int, stop: int
    ) -> bool:
        self._check(plan, start, stop)
        dtype, writes = self.layout.dtype, mode in (abi.PREVIEW, abi.DRAFT)
        arrays = address(gradient, dtype, stop), address(deltas, dtype, stop, written=writes)
        fixed = plan.memory, plan.segments, plan.options, plan.rates
        arguments = (*fixed, plan.clip_value, plan.clip_factor, *arrays, start, stop, mode)
        finite = True
        for number, variant in enumerate(self._variants):
            finite &= bool(kernel(variant, stop - start)(*arguments, number))
        return finite

    def _check(self, plan: Plan, start: int, stop: int) -> None:
        if plan.memory is not self._memory or not 0 <= start <= stop <= plan.selection.size:
            raise ValueError("the plan is from before a reconfigure, or the range is outside it")

    def _refine(
        self,
        refiner: Refiner,
        plan: Plan,
        gradient: Array,
        deltas: Array,
        recorded: Mapping[str, Array],
        work: int,
    ) -> bool:
        self._check(plan, 0, plan.selection.size)
        if refiner.reads_drafts:
            self._sweep(plan, abi.DRAFT, gradient, deltas, 0, plan.selection.size)
        return refiner.refine(plan, deltas, recorded, work)
