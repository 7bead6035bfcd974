"""Calls `NumpyRule.delta`, and carries the state that it leaves to the commit and to replay.

The record is one flat array. It starts with a flag for each array of state, by tensor and then by
name, which is 1 if that array changed. The values of those that changed follow in the same order.
"""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.errors import Invalid, PluginFailed, quoted
from gradwire.protocol.layout import Array, Layout
from gradwire_service.optim.matrix_rule import DraftTable
from gradwire_service.optim.numpy_rule import NumpyRule
from gradwire_service.optim.plan import Plan
from gradwire_service.optim.rule import StepInfo
from gradwire_service.optim.slot_arrays import SlotArrays, tensor_view

NEW_STATE = "new_state"  # A stored name.


class NumpySteps:
    """The `NumpyRule`s of one layout. Only `store` changes any state."""

    def __init__(self, layout: Layout, slots: SlotArrays, params: Array) -> None:
        self._layout, self._slots, self._params = layout, slots, params.view()
        self._params.flags.writeable = False

    def work_out(self, plan: Plan, table: DraftTable, drafts: Array) -> dict[str, Array]:
        """Turns these tensors' drafts into deltas, and returns the record of their new state."""
        held = self._arrays_of(table)
        record = buffers.empty(len(held) + sum(old.size for old in held), drafts.dtype)
        rates, flag, end = np.frombuffer(plan.rates), 0, len(held)
        for tensor, part, start in zip(*(column.tolist() for column in table[:3]), strict=True):
            rule, old = cast(NumpyRule, plan.parts.rules[part]), self._slots.summaries_of(tensor)
            w = tensor_view(self._layout, self._params, tensor)
            g = drafts[start : start + w.size].reshape(w.shape)
            at = StepInfo(float(rates[part]), int(self._slots.steps[tensor]) + 1, False, ())
            delta, new = _call(rule, g, w, old, at, self._layout.names[tensor])
            for name, before in old.items():
                after = record[end : end + before.size]
                _copy_without_subnormals(new[name].reshape(-1), after)
                record[flag] = has_changed = not np.array_equal(after, before.reshape(-1))
                flag, end = flag + 1, end + has_changed * before.size
            g[...] = delta  # Last, since the rule may have put `g` itself in its state.
        return {NEW_STATE: record[:end]} if held else {}

    def store(self, table: DraftTable, recorded: Mapping[str, Array]) -> None:
        if not (held := self._arrays_of(table)):
            return
        flags, values = np.split(recorded[NEW_STATE], [len(held)])
        changed = [array for array, flag in zip(held, flags, strict=True) if flag]
        if len(values) != sum(array.size for array in changed):
            raise ValueError("a rule's state_shapes have changed since this step was recorded")
        for array in changed:
            array[...], values = values[: array.size].reshape(array.shape), values[array.size :]

    def _arrays_of(self, table: DraftTable) -> list[Array]:
        states = map(self._slots.summaries_of, table.tensors.tolist())
        return [array for state in states for array in state.values()]


def _call(
    rule: NumpyRule, g: Array, w: Array, old: dict[str, Array], at: StepInfo, tensor: str
) -> tuple[Array, dict[str, Array]]:
    """The delta and the new state, each checked for its shape."""
    if not np.isfinite(g).all():  # The preview will refuse it, and LAPACK need not see it.
        return g, old
    state = {name: array.copy() for name, array in old.items()}
    try:
        delta = rule.delta(g, w, state, at)
    except np.linalg.LinAlgError as error:
        raise Invalid(f"{rule.name} cannot update {quoted(tensor)}: {error}.") from None
    for name in state.keys() ^ old.keys():
        fault = "removed" if name in old else "set, but its state_shapes do not declare,"
        raise PluginFailed(f"{rule.name} {fault} state[{name!r}] for {quoted(tensor)}.")

    def checked(what: str, value: Any, like: Array) -> Array:
        array = np.asarray(value)
        if array.shape != like.shape or array.dtype.kind not in "fiub":
            given = "None" if value is None else f"{array.dtype} of shape {array.shape}"
            raise PluginFailed(
                f"{rule.name} gave {given} as {what} for {quoted(tensor)}, "
                f"which needs real numbers of shape {like.shape}."
            )
        return array

    new = {name: checked(f"state[{name!r}]", state[name], old[name]) for name in old}
    return checked("the delta", delta, w), new


def _copy_without_subnormals(values: Array, into: Array) -> None:
    into[...] = values
    np.copyto(into, 0, where=abs(into) < np.finfo(into.dtype).smallest_normal)
