"""The stage between an update's two sweeps, where matrix rules turn their drafts into deltas."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Indices, Layout, Selection
from gradwire_service.optim.kernels import abi
from gradwire_service.optim.kernels.abi import Variant, address
from gradwire_service.optim.kernels.library import kernel
from gradwire_service.optim.matrix_rule import (
    CompiledMatrixRule,
    Draft,
    Drafts,
    DraftTable,
    MatrixRule,
    Stack,
)
from gradwire_service.optim.numpy_rule import NumpyRule
from gradwire_service.optim.numpy_steps import NEW_STATE, NumpySteps
from gradwire_service.optim.plan import Plan, Solution
from gradwire_service.optim.rule import Rule
from gradwire_service.optim.slot_arrays import SlotArrays, tensor_view

_SOLVED = "solved"  # A stored name: the deltas from `solve`, one tensor after another.


class _Covered(NamedTuple):
    """The tensors of a selection that need Python. Empty tensors are left out."""

    to_solve: dict[type[MatrixRule], DraftTable]
    solved_runs: list[tuple[slice, slice]]  # Each run's place when packed, and when recorded.
    in_numpy: DraftTable  # Those with a `summarise` or `refine` to call.
    with_delta: DraftTable  # Those of a `NumpyRule`.


class Refiner:
    """Runs the matrix rules of one layout.

    Only `store_recorded` and `abi.STORE_SUMMARIES` change any state.
    """

    def __init__(
        self,
        layout: Layout,
        rules: Sequence[Rule],
        part_of: Sequence[int],
        variants: Sequence[Variant],
        slots: SlotArrays,
        params: Array,
    ) -> None:
        """`part_of[tensor]` indexes `rules`. `variants` are the sweeps, as placements count."""
        self._layout, self._slots, self._params = layout, slots, params
        self._part_of = np.array(part_of, np.int64)
        used = {p: rule for p in set(part_of) if isinstance(rule := rules[p], MatrixRule)}
        self._recorded = [p for p, rule in used.items() if rule.solves()]
        self._with_delta = [p for p in self._recorded if isinstance(used[p], NumpyRule)]
        self._solvers = {p: type(used[p]) for p in self._recorded if p not in self._with_delta}
        self._numpy_steps = NumpySteps(layout, slots, params)
        self._in_numpy = [p for p, rule in used.items() if rule.uses_numpy()]
        self._kernels = [
            (number, refining)
            for number, sweep in enumerate(variants)
            if (refining := sweep.refining)
        ]
        self._geometries = self._describe(used)
        self._scratch_size = int(self._geometries[:, -abi.MAX_SUMMARIES :].sum(1).max())
        self._everything = self._cover(layout.everything)
        self._latest = layout.everything, self._everything
        self.solves = bool(self._recorded)
        # Outside `solve`, that is: its recorded results replace the drafts of its tensors.
        self.reads_drafts = bool(self._kernels or self._in_numpy or used.keys() - self._recorded)
        self.summarises = bool(self._scratch_size)

    @np.errstate(all="ignore")
    def solve(self, plan: Plan, drafts: Array, extras: Mapping[str, Array]) -> Solution:
        covered, dampings = self._covered(plan.selection), []
        if not covered.solved_runs:
            return Solution({}, None)
        for kind, table in covered.to_solve.items():
            for extra in kind.extras:
                given, shape = extras[extra.name].shape, extra.shape(self._layout.size)
                if given != shape:
                    wanted = " by ".join(map(str, shape))
                    raise Invalid(f"{extra.name} has shape {list(given)}: send {wanted} values.")
            dampings.append(kind.solve(self._drafts(plan, drafts, table), extras))
        new_state = self._numpy_steps.work_out(plan, covered.with_delta, drafts)
        solved = buffers.empty(covered.solved_runs[-1][1].stop, drafts.dtype)
        for packed, recorded in covered.solved_runs:
            solved[recorded] = drafts[packed]
        damping = max((d for d in dampings if d is not None), default=None)
        return Solution({_SOLVED: solved, **new_state}, damping)

    def refine(self, plan: Plan, drafts: Array, recorded: Mapping[str, Array], work: int) -> bool:
        """Does `abi.REFINE`, `abi.STORE_SUMMARIES` or both. A preview learns if all was finite."""
        covered, finite = self._covered(plan.selection), True
        if self._kernels:
            dtype, size = self._layout.dtype, plan.selection.size
            scratch = buffers.empty(self._scratch_size, dtype)
            arrays = address(drafts, dtype, size, written=True), address(scratch, dtype, 0)
            geometries = address(self._geometries, self._geometries.dtype, 0)
            fixed = plan.memory, plan.segments, plan.options, plan.rates, geometries
            for number, variant in self._kernels:
                finite &= bool(kernel(variant, size)(*fixed, *arrays, work, number))
        if self._in_numpy:
            for draft in self._drafts(plan, drafts, covered.in_numpy):
                finite &= self._refine_in_numpy(draft, work)
        if work & abi.REFINE and covered.solved_runs:
            if _SOLVED not in recorded:
                name = plan.parts.rules[self._recorded[0]].name
                raise ValueError(f"{name} needs the values from solve()")
            for packed, place in covered.solved_runs:
                drafts[packed] = recorded[_SOLVED][place]
        if NEW_STATE in recorded and not work & abi.STORE_SUMMARIES:
            finite &= bool(np.isfinite(recorded[NEW_STATE]).all())
        return finite

    def store_recorded(self, plan: Plan, recorded: Mapping[str, Array]) -> None:
        """Gives the `NumpyRule`s the state that `solve` worked out for them."""
        if self._with_delta:
            self._numpy_steps.store(self._covered(plan.selection).with_delta, recorded)

    @np.errstate(all="ignore")
    def _refine_in_numpy(self, draft: Draft, work: int) -> bool:
        if work & abi.REFINE and not draft.rule.solves():
            draft.rule.refine(draft)
        if work & abi.STORE_SUMMARIES:
            tiny = np.finfo(draft.values.dtype).smallest_normal
            for name, new in draft.summaries.items():
                self._slots.view(name, draft.tensor)[...] = np.where(abs(new) < tiny, 0, new)
        return all(np.isfinite(new).all() for new in draft.summaries.values())

    def _drafts(self, plan: Plan, packed: Array, table: DraftTable) -> Drafts:
        rates, layout = np.frombuffer(plan.rates), self._layout

        @np.errstate(all="ignore")
        def draft(index: int) -> Draft:
            tensor, part, start = (int(column[index]) for column in table[:3])
            rule, params = plan.parts.rules[part], tensor_view(layout, self._params, tensor)
            rule, lr = cast(MatrixRule, rule), float(rates[part])
            values = packed[start : start + params.size].reshape(params.shape)
            summaries = {s: self._slots.view(s, tensor) for s in rule.summaries(params.shape)}
            step, offset = int(self._slots.steps[tensor]) + 1, int(layout.offsets[tensor])
            draft = Draft(rule, lr, step, values, params, summaries, tensor, offset)
            summaries.update(rule.summarise(draft))
            return draft

        return Drafts(table, packed, plan.parts.rules, rates, draft)

    def _covered(self, selection: Selection) -> _Covered:
        if selection.is_everything or not (self._recorded or self._in_numpy):
            return self._everything
        latest = self._latest  # One update asks several times.
        if latest[0] is not selection:
            latest = self._latest = selection, self._cover(selection)
        return latest[1]

    def _cover(self, selection: Selection) -> _Covered:
        parts = self._part_of[selection.tensors]

        def places_of(wanted: list[int]) -> Indices:
            is_wanted = np.zeros(self._part_of.max() + 1, bool)
            is_wanted[wanted] = True
            return np.flatnonzero(is_wanted[parts] & (selection.sizes > 0))

        def table_of(wanted: list[int]) -> DraftTable:
            places = places_of(wanted)
            tensors = selection.tensors[places]
            _, _, rows, columns = self._geometries[tensors, : len(Stack._fields)].T
            return DraftTable(tensors, parts[places], selection.starts[places], rows, columns)

        tables = {
            kind: table_of([part for part, own in self._solvers.items() if own is kind])
            for kind in set(self._solvers.values())
        }
        solved = places_of(self._recorded)
        runs = _runs(selection.starts[solved].tolist(), selection.sizes[solved].tolist())
        to_solve = {kind: table for kind, table in tables.items() if len(table.tensors)}
        return _Covered(to_solve, runs, table_of(self._in_numpy), table_of(self._with_delta))

    def _describe(self, rules: Mapping[int, MatrixRule]) -> Indices:
        """An `abi.Geometry` for each tensor of these parts."""
        blank, width = [0] * abi.MAX_SUMMARIES, len(Stack._fields) + 2 * abi.MAX_SUMMARIES
        geometries = np.zeros((len(self._layout), width), np.int64)
        alike: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        for tensor, key in enumerate(zip(self._part_of.tolist(), self._layout.shapes, strict=True)):
            if key[0] in rules:
                alike.setdefault(key, []).append(tensor)
        for (part, shape), tensors in alike.items():
            summaries = {} if part in self._with_delta else rules[part].summaries(shape)
            sizes = [math.prod(own) for own in summaries.values()]
            if isinstance(rules[part], CompiledMatrixRule) and len(sizes) > abi.MAX_SUMMARIES:
                raise TypeError(f"a compiled rule can keep {abi.MAX_SUMMARIES} summaries at most")
            geometries[tensors] = *Stack.of(shape), *blank, *(sizes + blank)[: abi.MAX_SUMMARIES]
            for column, name in enumerate(list(summaries)[: abi.MAX_SUMMARIES], len(Stack._fields)):
                geometries[tensors, column] = [self._slots.starts[name, t] for t in tensors]
        return geometries


def _runs(starts: list[int], sizes: list[int]) -> list[tuple[slice, slice]]:
    """Where these stretches are, and would be if laid end to end. Neighbours are joined."""
    runs: list[list[int]] = []
    for start, size in zip(starts, sizes, strict=True):
        if runs and runs[-1][1] == start:
            runs[-1][1] += size
        else:
            runs.append([start, start + size])
    places, taken = [], 0
    for start, stop in runs:
        places.append((slice(start, stop), slice(taken, taken := taken + stop - start)))
    return places
