"""Prodigy's estimate of the distance to the solution, which all its tensors share.

One pass over the gradient gives the next estimate, and the usual sweep does the rest. The estimate
is recorded with the step, so that neither the commit nor a replay makes that pass again.
"""

from array import array
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from gradwire.protocol.layout import Array, Layout
from gradwire_service.optim.kernels.abi import Variant, address, pack_options
from gradwire_service.optim.kernels.library import kernel
from gradwire_service.optim.plan import Plan
from gradwire_service.optim.rules.prodigy import MEASURE, Estimate, Prodigy
from gradwire_service.optim.slot_arrays import SlotArrays

_ESTIMATE = "estimate"  # A stored name: the bytes of an `Estimate` in float64.


class Distance:
    """Each tensor holds a copy of the estimate, so that checkpoints need no new kind of entry.

    Only `store` changes it.
    """

    def __init__(self, layout: Layout, parts: Sequence[int], slots: SlotArrays) -> None:
        """`parts` are those that are Prodigy and have tensors."""
        self._dtype, self._parts = layout.dtype, parts
        self._copies = [slots.arrays[name] for name in Estimate._fields]
        self._measure = Variant(MEASURE, (), layout.dtype.char)

    def estimate(self, plan: Plan, gradient: Array) -> dict[str, Array]:
        """The estimate after this update, to be recorded."""
        old, size, sums = self._held(plan), plan.selection.size, np.zeros(2)
        own_rates = self._rates(plan, old)  # The kernel skips the other parts, whose rate is 0.
        rates = array("d", [own_rates.get(part, 0.0) for part in range(len(plan.parts.rules))])
        fixed = plan.memory, plan.segments, self._options(plan, old, old), rates.tobytes()
        arrays = address(gradient, self._dtype, size), address(sums, sums.dtype, 2, written=True)
        run = kernel(self._measure, size)
        run(*fixed, plan.clip_value, plan.clip_factor, *arrays, 0, size, 0, 0)
        new = self._rule(plan, self._parts[0]).next_estimate(old, *sums.tolist())
        return {_ESTIMATE: np.array(new).view(self._dtype)}

    def scaled(self, plan: Plan, recorded: Mapping[str, Array]) -> Plan:
        """The plan for the sweep, with d in the rates and options of Prodigy's parts."""
        old, new = self._held(plan), _read(recorded)
        rates = array("d", plan.rates)
        for part, rate in self._rates(plan, old).items():
            rates[part] = rate if new.k > old.k else 0.0  # With s at zero, there is no update.
        return plan._replace(rates=rates.tobytes(), options=self._options(plan, old, new))

    def is_finite(self, recorded: Mapping[str, Array]) -> bool:
        return bool(np.isfinite(_read(recorded)).all())

    def store(self, recorded: Mapping[str, Array]) -> None:
        if (new := _read(recorded)).k:
            for copies, value in zip(self._copies, new, strict=True):
                copies.fill(value)

    def _held(self, plan: Plan) -> Estimate:
        """The latest copy. A tensor that has just joined, or that a checkpoint lacked, has none."""
        latest = self._copies[-1].argmax()
        held = Estimate(*(float(copies[latest]) for copies in self._copies))
        return held if held.k >= 1 else self._rule(plan, self._parts[0]).first_estimate()

    def _rates(self, plan: Plan, old: Estimate) -> dict[int, float]:
        lrs = array("d", plan.rates)
        return {part: self._rule(plan, part).rate(lrs[part], old) for part in self._parts}

    def _options(self, plan: Plan, old: Estimate, new: Estimate) -> bytes:
        options = bytearray(plan.options)
        for part in self._parts:
            rule = self._rule(plan, part)
            own = pack_options(rule, (old.d, new.d, rule.sum_decay))
            options[part * len(own) : (part + 1) * len(own)] = own
        return bytes(options)

    @staticmethod
    def _rule(plan: Plan, part: int) -> Prodigy:
        return cast(Prodigy, plan.parts.rules[part])


def _read(recorded: Mapping[str, Array]) -> Estimate:
    return Estimate(*recorded[_ESTIMATE].view(np.float64).tolist())
