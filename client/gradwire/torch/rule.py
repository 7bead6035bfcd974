"""An optimizer of the service, seen as the `torch.optim` class of the same name."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.client import Client
from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.session import Document
from gradwire.torch.members import Group

_ALIASES = {"sparseadam": "adam"}
_KERNEL_CHOICES = ("foreach", "fused", "capturable")  # They say how torch computes, not what.
_TORCH_CLASSES = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
}


class Rule:
    """Where torch has the class, it checks the options, and a group has exactly its keys.

    `torch.distributed.checkpoint` needs that to move a file between the two. The service's other
    options are in a group only if they were given.
    """

    def __init__(self, client: Client, name: str, given: Mapping[str, Any]) -> None:
        if not isinstance(name, str):
            raise TypeError(f'Name the optimizer, as in "adamw", instead of {quoted(name)}.')
        self.asked, self.given = name.lower(), dict(given)
        self.name = _ALIASES.get(self.asked, self.asked)
        known = client.optimizers()
        if self.name not in known:
            raise Invalid(f"There is no optimizer {quoted(name)}; {suggestion(name, known)}")
        schemas = known[self.name]["options"]
        self._unlisted = {key: plain(schemas[key]["default"]) for key in schemas if key != "name"}
        self.slots: dict[str, str] = known[self.name]["state"]
        """The names in a parameter's state, each `elementwise`, `scalar` or `summary`."""
        self.others_slots = {slot for rule in known.values() for slot in rule["state"]}
        self.others_slots -= self.slots.keys()
        self.keeps_points = self.name in ("asgd", "schedule_free_adamw")
        """Whether its state has points in parameter space, which outlast a change of weights."""
        self._check_names(name)
        self._twin, self._extras = self._make_twin()
        self.defaults = (self._twin.defaults if self._twin else self._unlisted) | self._extras
        if self.is_schedule_free:
            self.defaults["train_mode"] = True

    @property
    def is_schedule_free(self) -> bool:
        return self.name == "schedule_free_adamw"

    def settings(self, groups: Sequence[Group], names: Sequence[Sequence[str]]) -> Document:
        """The first group's options are the session's own, so the history shows its rate."""
        first, *rest = self.options(groups)
        return {
            "optimizer": {"name": self.name, **first},
            "groups": [{"match": m, **own} for m, own in zip(names[1:], rest, strict=True)],
        }

    def options(self, groups: Sequence[Group]) -> list[Document]:
        unlisted = self._unlisted.items()
        return [{key: plain(group.get(key, value)) for key, value in unlisted} for group in groups]

    def complete(self, groups: list[Group]) -> None:
        """Fill in loaded groups as torch's class does. AdamW's keeps its decay decoupled."""
        lacking = [self._extras.keys() - group.keys() for group in groups]
        if self._twin:
            self._twin.__setstate__({"param_groups": groups})
            self._twin.param_groups = []
        for group, keys in zip(groups, lacking, strict=True):
            kept = keys | self._extras.keys() & {"decoupled_weight_decay"}
            group |= self.defaults | group | {key: self._extras[key] for key in kept}

    def first_state(self, param: Tensor) -> dict[str, Any]:
        """What torch's class holds for a parameter that has had no gradient."""
        if self.name != "adagrad":
            return {}
        start = self.defaults["initial_accumulator_value"]
        dtype = torch.promote_types(param.dtype, torch.float32)
        return {"step": self.count(0), "sum": torch.full(param.shape, start, dtype=dtype)}

    def counts_steps(self, param: Tensor) -> bool:
        return not (self.name == "sgd" or (self.name == "muon" and param.ndim == 2))

    def count(self, steps: int) -> Any:
        """A number of steps, as torch's class keeps it."""
        if self.asked == "sparseadam":
            return steps
        return torch.tensor(steps, dtype=torch.float32, device="cpu")

    def keeps_state(self, groups: Sequence[Group]) -> bool:
        return any(g["momentum"] for g in groups) if self.name == "sgd" else bool(self.slots)

    def moves_every_row(self, group: Group) -> bool:
        """Whether torch's class of this name also moves the rows that a sparse gradient lacks."""
        return self.name == "sgd" and bool(group["momentum"])

    def _check_names(self, name: str) -> None:
        if self.given.get("differentiable"):
            raise Invalid("A step on the service cannot be differentiable.")
        for key in self.given:
            if key not in (*self._unlisted, *_KERNEL_CHOICES, "differentiable"):
                advice = suggestion(key, self._unlisted)
                raise TypeError(f"{name} takes no option {quoted(key)}; {advice}")

    def _make_twin(self) -> tuple[torch.optim.Optimizer | None, Document]:
        """torch's optimizer on a stand-in parameter, and the options that it does not take."""
        kind = _TORCH_CLASSES.get(self.asked)
        takes = inspect.signature(kind).parameters if kind else {}
        shared = {key: value for key, value in self.given.items() if key in takes}
        extras = {k: v for k, v in self.given.items() if k in self._unlisted and k not in takes}
        if kind is None:
            return None, extras
        try:
            return kind([torch.zeros(1, 1, device="cpu")], **shared), extras
        except ValueError as error:
            raise Invalid(f"{kind.__name__} cannot take {shared}. {error}") from None


def plain(value: Any) -> Any:
    """Rates and betas may be tensors, and JSON gives lists where torch has tuples."""
    if type(value) in (float, bool):
        return value
    if hasattr(value, "tolist"):
        value = value.item() if value.reshape(-1).shape == (1,) else value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value
