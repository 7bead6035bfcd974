"""Between a session's checkpoint and the state of a `torch.optim` class."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from gradwire.checkpoint import ROUNDING_ERRORS, SEARCH, Checkpoint, updates_in, without_search
from gradwire.protocol import safetensors
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array
from gradwire.session import Document
from gradwire.torch.arrays import to_array
from gradwire.torch.parameters import ParamSet
from gradwire.torch.rule import Rule

Slots = dict[Any, dict[str, Any]]
"""What `optimizer.state` holds: for each parameter, its tensors by name."""

MASTER = "master_weight"
_OF_ANY_RULE = ("step", MASTER, "ema", "ema_age", "ema_mark")
ENTRY = "gradwire"
BEFORE_TAKING = "before taking the session's weights"
"""The `author` of a state that was saved before the model got the session's weights."""


@dataclass
class RunProgress:
    """The parts of a checkpoint that torch's state has no place for.

    `ledger` has the counters, the schedule's progress and the history. `arrays` has every entry
    that is not a parameter or a slot, such as accumulated gradients.
    """

    ledger: str | None = None
    arrays: dict[str, Array] = field(default_factory=dict)
    author: str | None = None
    """Names the optimizer that wrote this, if that was before its first step."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        arrays = {key: a for key, a in checkpoint.entries.items() if not key.startswith("state/")}
        return cls(checkpoint.ledger, arrays)

    @classmethod
    def popped_from(cls, state_dict: StateDict) -> Self:
        """Read it from a state dict, removing it from the first group, which must be a copy."""
        entry = dict(state_dict.get(ENTRY, {}))
        ledger, author = entry.pop("ledger", None), entry.pop("author", None)
        if packed := state_dict["param_groups"][0].pop(ENTRY, None):
            arrays, metadata = safetensors.load(packed)
            return cls(metadata.get("ledger"), arrays, author)
        return cls(ledger, {key: to_array(value).copy() for key, value in entry.items()}, author)

    def put_in(self, state_dict: StateDict, *, is_needed: bool, is_named: bool) -> None:
        """Add this to a state dict: to its first group if `is_needed`, and its top if `is_named`.

        `torch.distributed.checkpoint` keeps only groups and state, and wants the same keys in a
        file as in the optimizer. So the group gets this key only if the next step depends on it.
        """
        text = self.ledger if is_needed else without_search(self.ledger)  # That needs its arrays.
        ledger = {} if text is None else {"ledger": text}
        if is_needed:
            packed = b"".join(safetensors.dump(self.arrays, ledger))
            state_dict["param_groups"][0][ENTRY] = packed
        if is_named:
            author = {} if self.author is None else {"author": self.author}
            state_dict[ENTRY] = author if is_needed else author | ledger

    def for_another_layout(self) -> Self:
        """A copy without the arrays that must cover every tensor of the layout."""
        whole = (*ROUNDING_ERRORS, *SEARCH, "start/")
        arrays = {key: array for key, array in self.arrays.items() if not key.startswith(whole)}
        return type(self)(without_search(self.ledger), arrays)


def is_remote(slot: Any, rule: Rule) -> bool:
    """Whether the service keeps this entry of a parameter's state. Any other is the user's own."""
    return slot in rule.slots or slot in _OF_ANY_RULE


def remote_part(state: Mapping[Any, Any], rule: Rule) -> Slots:
    """The entries that the service keeps, without the empty ones that `state[p]` leaves behind."""
    parts = {
        param: {slot: v for slot, v in slots.items() if is_remote(slot, rule) and v is not None}
        for param, slots in state.items()
        if isinstance(param, Tensor) and slots
    }
    return {param: slots for param, slots in parts.items() if slots}


def slots_in(checkpoint: Checkpoint, param_set: ParamSet, rule: Rule) -> Slots:
    """A checkpoint's state in torch's form, as new tensors on the CPU."""
    by_name: dict[str, dict[str, Array]] = {name: {} for name in param_set.layout.names}
    for key, array in checkpoint.entries.items():
        if key.startswith("state/"):
            _, slot, name = key.split("/", 2)
            by_name[name][slot] = array
    state = {}
    for param, (name, held) in zip(param_set.params, by_name.items(), strict=True):
        is_given = "step" in held and not checkpoint.is_downloaded
        if (steps := int(held.pop("step", 0))) or is_given:
            if param.itemsize < param_set.layout.dtype.itemsize and name in checkpoint.params:
                held[MASTER] = checkpoint.params[name]
            state[param] = {"step": rule.count(steps)} if rule.counts_steps(param) else {}
            state[param] |= {slot: torch.from_numpy(np.array(a)) for slot, a in held.items()}
        else:
            state[param] = rule.first_state(param, held)
    return {param: slots for param, slots in state.items() if slots}


def to_checkpoint(
    state: Slots, progress: RunProgress, param_set: ParamSet, rule: Rule, settings: Document
) -> Checkpoint:
    """A checkpoint of `state`, which is a `remote_part`. The two share no memory."""
    checkpoint, counts = Checkpoint(settings), [0]
    for name, param in zip(param_set.layout.names, param_set.params, strict=True):
        arrays = {slot: _array(slot, name, v) for slot, v in state.get(param, {}).items()}
        if not arrays:
            continue
        if (master := arrays.pop(MASTER, None)) is not None:
            checkpoint.params[name] = master
        # SGD and Muon count no steps, and have state once they have taken one.
        arrays["step"] = np.array(arrays.get("step", 1), np.int64)
        counts.append(int(arrays["step"]))
        for slot, array in arrays.items():
            if rule.slots.get(slot) == "elementwise" and array.shape != param.shape:
                raise Invalid(
                    f"The state's {quoted(slot)} for {quoted(name)} has the shape "
                    f"{list(array.shape)}, not {list(param.shape)}."
                )
            checkpoint.entries[f"state/{slot}/{name}"] = array
    checkpoint.updates = max(counts)
    if progress.ledger is not None:
        checkpoint.updates, checkpoint.ledger = updates_in(progress.ledger), progress.ledger
        checkpoint.entries |= progress.arrays
    return checkpoint


def check_rule_matches(state: Mapping[Any, Any], rule: Rule) -> None:
    """Refuse a state that another optimizer wrote.

    With its step count but without this rule's moments, the next step would be far too long.
    """
    for slots in state.values():
        if isinstance(slots, dict) and (odd := rule.foreign(slots)):
            raise Invalid(f"This state is another optimizer's: {rule.name} keeps no {min(odd)}.")
        if isinstance(slots, dict) and (odd := rule.lacking(slots)):
            raise Invalid(f"This state lacks {min(odd)}, which {rule.name} needs.")


def are_same(first: Slots, second: Slots) -> bool:
    return first.keys() == second.keys() and all(
        slots.keys() == second[param].keys()
        and all(np.array_equal(_view(v), _view(second[param][slot])) for slot, v in slots.items())
        for param, slots in first.items()
    )


def _array(slot: str, name: str, value: Any) -> Array:
    if not isinstance(value, Tensor | int | float):
        raise Invalid(
            f"The state's {quoted(slot)} for {quoted(name)} must be a tensor or a number."
        )
    return np.array(_view(value), None if isinstance(value, Tensor) else np.float64)


def _view(value: Any) -> Any:
    """A value as an array or a number. It is made dense, since SGD's momentum may be sparse."""
    return to_array(value.to_dense()) if isinstance(value, Tensor) else value
