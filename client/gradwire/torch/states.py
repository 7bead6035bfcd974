"""Between a session's checkpoint and the state of a `torch.optim` class."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.protocol import safetensors
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Layout
from gradwire.session import Document
from gradwire.torch.arrays import to_array
from gradwire.torch.members import Members
from gradwire.torch.weights import Weights
from gradwire.transport.link import to_json

MASTER = "master_weight"
_PER_TENSOR = ("params/", "state/")


@dataclass
class State:
    by_param: dict[Tensor, dict[str, Any]]
    rest: dict[str, Any] = field(default_factory=dict)
    """What torch has no place for: the `ledger`, and the checkpoint's other entries by name."""
    weights_checksum: int | None = None
    """Tells which weights this was saved beside."""

    def masters(self) -> dict[Tensor, Tensor]:
        """Those finer than their parameter. After a stay in a torch class, they are not."""
        return {
            param: master
            for param, slots in self.by_param.items()
            if (master := slots.get(MASTER)) is not None
            and master.itemsize > param.itemsize
            and master.shape == param.shape
        }

    def for_another_layout(self) -> "State":
        """Without the entries that must cover every tensor."""
        whole = ("carry", "start/")
        return State(self.by_param, {k: v for k, v in self.rest.items() if not k.startswith(whole)})

    def with_only(self, slots: Mapping[Tensor, Container[str]]) -> "State":
        by_param = {
            param: {slot: value for slot, value in held.items() if slot in slots.get(param, ())}
            for param, held in self.by_param.items()
        }
        return State(by_param, self.rest)

    def is_within(self, other: "State") -> bool:
        """Whether loading this would leave a session that is at `other` as it is."""
        return (
            self.by_param.keys() == other.by_param.keys()
            and all(_same(slots, other.by_param[param]) for param, slots in self.by_param.items())
            and (not self.rest or _same(self.rest, other.rest))
        )


def from_checkpoint(checkpoint: bytes, members: Members, rule: str) -> State:
    """As in torch, a parameter that has never had a gradient has no state."""
    arrays, metadata = safetensors.load(checkpoint)
    by_name: dict[str, dict[str, Array]] = {name: {} for name in members.layout.names}
    rest: dict[str, Any] = {"ledger": metadata["ledger"]}
    for key, array in arrays.items():
        if key.startswith("state/"):
            _, slot, name = key.split("/", 2)
            by_name[name][slot] = array
        elif not key.startswith(_PER_TENSOR):
            rest[key] = _copy(array)
    by_param = {}
    for param, (name, held) in zip(members.params, by_name.items(), strict=True):
        if steps := int(held.pop("step")):
            if param.itemsize < members.layout.dtype.itemsize:
                held[MASTER] = arrays[f"params/{name}"]
            slots = {slot: _copy(array) for slot, array in held.items()}
            if slots := _count(steps, rule, param) | slots:
                by_param[param] = slots
    return State(by_param, rest)


def to_checkpoint(state: State, weights: Weights, settings: Document) -> bytes:
    layout = weights.members.layout
    arrays = {f"params/{name}": array for name, array in weights.named.items()}
    for name, param in zip(layout.names, weights.members.params, strict=True):
        slots = {s: v for s, v in state.by_param.get(param, {}).items() if v is not None}
        if slots:  # SGD and Muon count no steps, and have state once they have taken one.
            arrays[f"state/step/{name}"] = np.array(int(slots.pop("step", 1)), np.int64)
        slots.pop(MASTER, None)
        arrays |= {f"state/{slot}/{name}": _values(slot, name, v) for slot, v in slots.items()}
    arrays |= {key: to_array(value) for key, value in state.rest.items() if key != "ledger"}
    metadata = {
        "gradwire_format": "1",
        "settings": to_json(settings | form_of(layout)),
        **{key: value for key, value in state.rest.items() if key == "ledger"},
    }
    return b"".join(safetensors.dump(arrays, metadata))


def form_of(layout: Layout) -> Document:
    """A layout as the settings of a creation or a checkpoint."""
    shapes = [{"name": n, "shape": s} for n, s in zip(layout.names, layout.shapes, strict=True)]
    return {"shapes": shapes, "dtype": layout.dtype.name}


def _count(steps: int, rule: str, param: Tensor) -> dict[str, Any]:
    """The number of steps, as torch's class keeps it."""
    if rule == "sgd" or (rule == "muon" and param.ndim == 2):
        return {}
    if rule == "sparseadam":
        return {"step": steps}
    return {"step": torch.tensor(steps, dtype=torch.float32, device="cpu")}


def _values(slot: str, name: str, value: Any) -> Array:
    if isinstance(value, Tensor):
        return to_array(value.to_dense())  # SGD's momentum is sparse if the gradients were.
    if isinstance(value, int | float):
        return np.array(value, np.float64)
    raise Invalid(f"The state's {quoted(slot)} for {quoted(name)} must be a tensor or a number.")


def _copy(array: Array) -> Tensor:
    return torch.from_numpy(array.copy())


def _same(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    def plain(value: Any) -> Any:
        return to_array(value.to_dense()) if isinstance(value, Tensor) else value

    return first.keys() == second.keys() and all(
        np.array_equal(plain(value), plain(second[key])) for key, value in first.items()
    )
