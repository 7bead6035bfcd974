"""The parameters and the rules' state, and updates that are previewed before they are applied."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Indices, Layout, Selection
from gradwire_service.optim.ema import Ema
from gradwire_service.optim.kernels import abi
from gradwire_service.optim.kernels.abi import Record, Variant, address
from gradwire_service.optim.kernels.library import kernel
from gradwire_service.optim.plan import Coverage, Parts, Plan, Solution
from gradwire_service.optim.rule import Draft, Rule
from gradwire_service.optim.state import State, aligned_zeros, tensor_view

_SOLVED = "solved"  # A stored name: the deltas from `solve`, one tensor after another.
_NO_SOLUTION = Solution({}, None)


class Optimizer:
    """`plan`, `solve` and `preview` change nothing, and several threads may be in them at once."""

    def __init__(
        self, layout: Layout, rules: Sequence[Rule], group_of: Indices, ema: float | None
    ) -> None:
        """`group_of[tensor]` indexes `rules`. The parameters are zeros until `replace_params`."""
        self.layout = layout
        self._params = aligned_zeros(layout.size, layout.dtype)
        self._everything = Coverage(layout.everything)
        self._ema: Ema | None = None
        self._assign(rules, group_of)
        self._lay_out(None)
        self._average(ema)

    @property
    def params(self) -> Array:
        return self._params

    def reconfigure(self, rules: Sequence[Rule], group_of: Indices, ema: float | None) -> None:
        """Keeps the state that still means the same, and starts the rest afresh."""
        before = self._structure
        self._assign(rules, group_of)
        if self._structure != before:
            self._lay_out(self._state)
        self._average(ema)

    def replace_params(self, values: Array) -> None:
        """Keeps the moments. Averages, and other points, restart where a value changes."""
        self._state.move_points(values)
        if self._ema:
            self._ema.move(values)
        self._params[:] = values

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
        for tensor in selection.rows:
            if not (rule := self._rule_of(tensor)).elementwise:
                name = quoted(self.layout.names[tensor])
                raise Invalid(f"{rule.name} cannot take sparse rows: send {name} whole.")
        coverage = self._everything if selection.is_everything else Coverage(selection)
        limit = math.inf if clip_value is None else clip_value
        packed = parts.pack_rates(rates)
        elementwise = not self._drafted
        return Plan(
            selection, elementwise, coverage, parts, packed, limit, clip_factor, self._memory
        )

    def solve(self, plan: Plan, gradient: Array, extras: Mapping[str, Array]) -> Solution:
        """Does the part that needs BLAS. Record its arrays, and give them to `preview` and `apply`.

        `extras` holds an array for each of the rules' `extras`, which has passed its `check`.
        """
        if not self._solves:
            return _NO_SOLUTION
        stream = np.empty(plan.selection.size, self.layout.dtype)
        drafts = [draft for draft in self._draft(plan, gradient, stream) if draft.rule.solved]
        if not drafts:
            return _NO_SOLUTION
        dampings = []
        for kind in {type(draft.rule) for draft in drafts}:
            for extra in kind.extras:
                given, shape = extras[extra.name].shape, extra.shape(self.layout.size)
                if given != shape:
                    wanted = " by ".join(map(str, shape))
                    raise Invalid(f"{extra.name} has shape {list(given)}: send {wanted} values.")
            with np.errstate(all="ignore"):
                dampings.append(kind.solve([d for d in drafts if type(d.rule) is kind], extras))
        values = np.concatenate([draft.values.ravel() for draft in drafts])
        return Solution(
            {_SOLVED: values}, max((d for d in dampings if d is not None), default=None)
        )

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
        summaries = []
        if not plan.elementwise:
            if (start, stop) != (0, plan.selection.size):
                raise ValueError("these rules can only be previewed whole")
            drafts = self._draft(plan, gradient, delta)
            summaries = _summarise(drafts)
            _refine(drafts, summaries, recorded.get(_SOLVED))
        finite = self._sweep(plan, abi.PREVIEW, gradient, delta, start, stop)
        return finite and all(np.isfinite(new).all() for own in summaries for new in own.values())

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
        size, stream = plan.selection.size, gradient
        if not plan.elementwise and (sent is None or self._summarises):
            stream = np.empty(size, self.layout.dtype)
            drafts = self._draft(plan, gradient, stream)
            summaries = _summarise(drafts)
            if sent is None:
                _refine(drafts, summaries, recorded.get(_SOLVED))
            tiny = np.finfo(stream.dtype).smallest_normal
            for draft, own in zip(drafts, summaries, strict=True):
                for name, new in own.items():
                    draft.summaries[name][...] = np.where(abs(new) < tiny, 0, new)
        if self._ema:
            self._ema.before_update(plan.coverage)
        if sent is None:
            self._sweep(plan, abi.APPLY, gradient, stream, 0, size)
        else:
            self._sweep(plan, abi.APPLY_SENT, gradient, sent, 0, size)

    def eval_params(self) -> Array:
        """A copy of the point to evaluate or ship, which may not be the one that is trained."""
        if self._ema:
            return self._ema.read()
        point = self._params.copy()
        for tensor in range(len(self.layout)):
            if (rule := self._rule_of(tensor)).eval_point:
                w = tensor_view(self.layout, point, tensor)
                state = [self._state.view(slot.name, tensor) for slot in rule.slots]
                w[...] = rule.eval_point(w, *state)
        return point

    def arrays(self) -> dict[str, Array]:
        """All that changes, apart from `params`, as flat arrays that may be written."""
        return self._state.arrays | (self._ema.arrays() if self._ema else {})

    def named_arrays(self) -> dict[str, Array]:
        """The same memory, as "slot/tensor" and in torch's shapes."""
        return self._state.named_arrays() | (self._ema.named_arrays() if self._ema else {})

    def _assign(self, rules: Sequence[Rule], group_of: Indices) -> None:
        self._rules, self._parts = list(rules), Parts(rules)
        grouped = zip(group_of.tolist(), self.layout.shapes, strict=True)
        self._part_of: list[int] = [
            self._parts.firsts[group] + rules[group].part_for(shape) for group, shape in grouped
        ]
        self._structure = self._part_of, [(type(rule), rule.slots) for rule in self._parts.rules]
        """All that decides which kernels run and where their state lies."""

    def _lay_out(self, old: State | None) -> None:
        by_tensor = [self._parts.rules[part] for part in self._part_of]
        self._state = State(self.layout, by_tensor, self._params)
        if old and old.same_shape_as(self._state):
            self._state = old
        else:
            self._state.start_from(old)
        self._place()
        self._drafted = {tensor for tensor, rule in enumerate(by_tensor) if not rule.elementwise}
        self._solves = any(by_tensor[tensor].solved for tensor in self._drafted)
        self._summarises = any(by_tensor[t].summaries(self.layout.shapes[t]) for t in self._drafted)

    def _average(self, decay: float | None) -> None:
        if decay is None:
            self._ema = None
        elif self._ema:
            self._ema.set_decay(decay)
        else:
            self._ema = Ema(self.layout, self._params, decay)

    def _place(self) -> None:
        """Tells the kernels which tensors are theirs, and where the state of each is."""
        state, rules = self._state, self._parts.rules
        variants = [Variant.of(rule, self.layout.dtype) for rule in rules]
        self._variants = list(dict.fromkeys(variants[part] for part in self._part_of))
        slots = [[slot.name for slot in rule.slots] + [""] * abi.MAX_SLOTS for rule in rules]
        scalars = [[slot.name for slot in rule.scalars] + [""] * abi.MAX_SCALARS for rule in rules]
        placements = [
            (
                self._variants.index(variants[part]),
                part,
                *(state.starts.get((name, t), 0) - offset for name in slots[part][: abi.MAX_SLOTS]),
                *(state.starts.get((name, t), 0) for name in scalars[part][: abi.MAX_SCALARS]),
            )
            for t, (part, offset) in enumerate(
                zip(self._part_of, self.layout.offsets.tolist(), strict=True)
            )
        ]
        table = np.array(placements, np.int64)
        self._memory = Record(
            abi.Memory(self._params, state.moments, state.scalars, state.steps, table)
        )

    def _rule_of(self, tensor: int) -> Rule:
        return self._parts.rules[self._part_of[tensor]]

    def _overridden(self, rules: Sequence[Rule]) -> Parts:
        parts = Parts(rules)
        for new, old in zip(parts.rules, self._parts.rules, strict=True):
            if type(new) is not type(old):
                raise Invalid(f"One step cannot change {old.name} to {new.name}: use PATCH.")
            for wanted, held in zip(new.slots, old.slots, strict=True):
                if wanted.used and not held.used:
                    raise Invalid(
                        f"This step's options need {wanted.name}, which the session's {old.name} "
                        "does not keep: set them with PATCH first."
                    )
        return parts

    def _sweep(
        self, plan: Plan, mode: int, gradient: Array, stream: Array, start: int, stop: int
    ) -> bool:
        if plan.memory is not self._memory or not 0 <= start <= stop <= plan.selection.size:
            raise ValueError("the plan is from before a reconfigure, or the range is outside it")
        dtype, writes = self.layout.dtype, mode in (abi.PREVIEW, abi.DRAFT)
        arguments = (
            *(plan.memory, plan.coverage.record, plan.parts.options, plan.rates),
            *(plan.clip_value, plan.clip_factor),
            *(address(gradient, dtype, stop), address(stream, dtype, stop, written=writes)),
            *(start, stop, mode),
        )
        finite = True
        for number, variant in enumerate(self._variants):
            finite &= bool(kernel(variant).for_size(stop - start)(*arguments, number))
        return finite

    def _draft(self, plan: Plan, gradient: Array, stream: Array) -> list[Draft]:
        """Fills `stream` with the drafts of the tensors whose rule is not elementwise."""
        self._sweep(plan, abi.DRAFT, gradient, stream, 0, plan.selection.size)
        rates, drafts = plan.parts.unpack_rates(plan.rates), []
        for tensor, values in plan.selection.split(stream):
            if tensor in self._drafted and values.size:
                part = self._part_of[tensor]
                rule, step = plan.parts.rules[part], int(self._state.steps[tensor]) + 1
                params = tensor_view(self.layout, self._params, tensor)
                summaries = {s: self._state.view(s, tensor) for s in rule.summaries(values.shape)}
                offset = int(self.layout.offsets[tensor])
                drafts.append(Draft(rule, rates[part], step, values, params, summaries, offset))
        return drafts


@np.errstate(all="ignore")
def _summarise(drafts: Sequence[Draft]) -> list[dict[str, Array]]:
    return [draft.rule.summarise(draft) for draft in drafts]


@np.errstate(all="ignore")
def _refine(
    drafts: Sequence[Draft], summaries: Sequence[dict[str, Array]], solved: Array | None
) -> None:
    """Turns the drafts into deltas."""
    taken = 0
    for draft, own in zip(drafts, summaries, strict=True):
        if not draft.rule.solved:
            draft.rule.refine(draft, own)
        elif solved is None:
            raise ValueError(f"{draft.rule.name} needs the values from solve()")
        else:
            draft.values.reshape(-1)[:] = solved[taken : taken + draft.values.size]
            taken += draft.values.size
