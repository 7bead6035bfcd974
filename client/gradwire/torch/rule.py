"""An optimizer of the service, seen as the `torch.optim` class of the same name."""

import inspect
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.client import Client
from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire.protocol.layout import Array
from gradwire.session import Document
from gradwire.torch.parameters import Group

_ALIASES = {"sparseadam": "adam"}
_KERNEL_CHOICES = ("foreach", "fused", "capturable")  # They say how torch computes, not what.
_TORCH_CLASSES = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
}
_SWITCHES = {"momentum": "momentum_buffer", "amsgrad": "max_exp_avg_sq", "centered": "grad_avg"}
"""Options that need a slot of state. While one is off, torch keeps it; the service does not."""
_FOR_SPARSE = 'Use "adam", which takes dense and sparse gradients together.'


class Unsupported(Invalid, RuntimeError):
    """A gradient for which torch's class raises `RuntimeError`."""


class Rule:
    """Translates options and state between one of the service's optimizers and torch's class.

    If torch has the class, that checks the options, and a group has exactly its keys.
    `torch.distributed.checkpoint` needs this to load one's files into the other. Options that only
    the service has are in a group only if the user gave them.
    """

    own_options: tuple[str, ...] = ()
    """Options of torch's class that the client carries out, and the service never sees."""
    takes_step_options = True
    """If not, every change to a group's options is patched."""

    def __init__(self, client: Client, name: str, given: Mapping[str, Any]) -> None:
        if not isinstance(name, str):
            raise TypeError(f'Name the optimizer, as in "adamw", instead of {quoted(name)}.')
        self.asked, self.given = name.lower(), dict(given)
        self.name = _ALIASES.get(self.asked, self.asked)
        known = client.optimizers()
        if self.name not in known:
            raise Invalid(f"There is no optimizer {quoted(name)}; {suggestion(name, known)}")
        schemas = known[self.name]["options"]
        self._service_defaults = {
            key: plain(schemas[key]["default"]) for key in schemas if key != "name"
        }
        self.slots: dict[str, str] = known[self.name]["state"]
        """The names in a parameter's state, each `elementwise`, `scalar` or `summary`."""
        self._states: dict[str, dict[str, str]] = {key: known[key]["state"] for key in known}
        self.keeps_points = self.name in ("asgd", "prodigy", "schedule_free_adamw")
        """Whether its state has points in parameter space, which torch keeps if weights change."""
        self.has_solver = self.name in ("lbfgs", "newton")
        self.needs_sparse = self.asked == "sparseadam"
        self._check_names(name)
        self._torch_optimizer, self._service_options = self._make_torch_optimizer()
        self._torchs_keys = {*self._torch_optimizer.defaults} if self._torch_optimizer else set()
        self._switches = _SWITCHES if self.name in ("sgd", "rmsprop", "adam", "adamw") else {}
        self.defaults = (
            self._torch_optimizer.defaults if self._torch_optimizer else self._service_defaults
        ) | self._service_options
        if self.is_schedule_free:
            self.defaults["train_mode"] = True

    @property
    def is_schedule_free(self) -> bool:
        return self.name == "schedule_free_adamw"

    def settings(self, groups: Sequence[Group], names: Sequence[Sequence[str]]) -> Document:
        """The session's `optimizer` and `groups` for these torch groups.

        The first group's options become `optimizer`, so that the history shows that group's rate.
        """
        first, *rest = self.options(groups)
        rest = [{key: _without_null(key, value) for key, value in own.items()} for own in rest]
        return {
            "optimizer": {"name": self.name, **first},
            "groups": [{"match": m, **own} for m, own in zip(names[1:], rest, strict=True)],
        }

    def options(self, groups: Sequence[Group]) -> list[Document]:
        service_defaults = self._service_defaults.items()
        return [
            {key: self._option(key, group.get(key, value)) for key, value in service_defaults}
            for group in groups
        ]

    def real_changes(self, changes: Document, held: Document) -> Document:
        """A group's changes as the service takes them, without any equivalent to what is `held`."""
        if changes.keys() == {"lr"} and type(changes["lr"]) is float:
            return changes  # The fast path: a scheduler does this at every step.
        return {
            key: value
            for key, given in changes.items()
            if (value := _without_null(key, self._option(key, given)))
            != _without_null(key, held[key])
        }

    def switched_off(self, changes: Document) -> Document:
        """The changes that, if the session held them, would make it drop a slot."""
        return {key: changes[key] for key in self._switches if not changes.get(key, True)}

    def keeping_slots(
        self, groups: Sequence[Group], first: Sequence[Document], state: Mapping[Any, Any]
    ) -> list[Group]:
        """Copies of the groups, adjusted so that the service keeps every slot that `state` uses.

        An option that is off, but whose slot is in use, gets its value from `first`.
        """
        kept = [dict(group) for group in groups]
        for group, options in zip(kept, first, strict=False):
            for key in self.switched_off(group):
                if any(_SWITCHES[key] in state.get(param, ()) for param in group["params"]):
                    group[key] = options[key]
        return kept

    def complete(self, groups: list[Group]) -> None:
        """Fill in loaded groups' options as torch's class does. AdamW's decay stays decoupled."""
        lacking = [self._service_options.keys() - group.keys() for group in groups]
        if self._torch_optimizer:
            self._torch_optimizer.__setstate__({"param_groups": groups})
            self._torch_optimizer.param_groups = []
        for group, keys in zip(groups, lacking, strict=True):
            kept = keys | self._service_options.keys() & {"decoupled_weight_decay"}
            group |= self.defaults | group | {key: self._service_options[key] for key in kept}

    def first_state(self, param: Tensor, held: Mapping[str, Array]) -> dict[str, Any]:
        """What torch's class holds for a parameter that has had no gradient."""
        if self.name != "adagrad":
            return {}
        if "sum" in held:  # A loaded state may have started from another value.
            return {"step": self.count(0), "sum": torch.from_numpy(held["sum"].copy())}
        start = plain(self.defaults["initial_accumulator_value"])
        dtype = torch.promote_types(param.dtype, torch.float32)
        return {"step": self.count(0), "sum": torch.full(param.shape, start, dtype=dtype)}

    def foreign(self, slots: Collection[str]) -> set[str]:
        """Those of a parameter's `slots` that show another optimizer to have written them.

        Users keep their own entries there too. So for a rule that torch lacks, whose names may be
        as common as "d", one name is not enough.
        """
        found: set[str] = set()
        for name, state in self._states.items():
            arrays = {slot for slot, kind in state.items() if kind != "scalar"}
            if name in _TORCH_CLASSES or (arrays and arrays.issubset(slots)):
                found |= state.keys() & slots
        return found - self.slots.keys()

    def lacking(self, slots: Collection[str]) -> set[str]:
        """The slots that torch's class needs and that are missing from a parameter's `slots`."""
        has_any = "step" in slots or not self.slots.keys().isdisjoint(slots)
        if not (self._torch_optimizer and has_any) or self.name in ("sgd", "muon"):
            return set()
        always = {slot for slot, kind in self.slots.items() if kind != "summary"}
        return ({"step"} | always) - {*_SWITCHES.values(), *slots}

    def counts_steps(self, param: Tensor) -> bool:
        return not (self.name == "sgd" or (self.name == "muon" and param.ndim == 2))

    def count(self, steps: int) -> Any:
        """A number of steps, as torch's class keeps it."""
        if self.asked == "sparseadam":
            return steps
        return torch.tensor(steps, dtype=torch.float32, device="cpu")

    def keeps_state(self, groups: Sequence[Group]) -> bool:
        return any(g["momentum"] for g in groups) if self.name == "sgd" else bool(self.slots)

    def gradient(self, grad: Tensor, group: Group) -> Tensor:
        """`grad` in the form that has the same effect as in torch. Raises if torch would refuse it.

        The exception is "adam", which takes both dense and sparse gradients. torch needs two
        optimizers for that.
        """
        if not grad.is_sparse:
            if self.needs_sparse:
                raise Unsupported(f"sparseadam does not support dense gradients. {_FOR_SPARSE}")
            return grad
        if self.needs_sparse:
            return _as_rows(grad)
        if self.name in ("sgd", "adagrad"):
            if group["weight_decay"] and not group.get("decoupled_weight_decay"):
                raise Unsupported(
                    "weight_decay is not compatible with sparse gradients. "
                    "Put the embedding in a group with weight_decay=0."
                )
        elif self._torch_optimizer and self.name != "adam":
            raise Unsupported(f"{self.name} does not support sparse gradients. {_FOR_SPARSE}")
        # torch's momentum also moves the rows that the gradient lacks.
        return grad.to_dense() if self.name == "sgd" and group["momentum"] else grad

    def _option(self, key: str, value: Any) -> Any:
        """The value that makes the service do what torch's class does with `value`."""
        value = plain(value)
        if key not in self._torchs_keys:
            return value
        if key == "initial_accumulator_value":  # Adagrad ignores a group's own.
            value = plain(self.defaults[key])
        default = self._service_defaults[key]
        if isinstance(default, bool):
            return bool(value)
        if isinstance(default, int | float) and (value is None or isinstance(value, str)):
            raise TypeError(f"{key} must be a number, not {quoted(value)}.")
        value = _as_json_numbers(value)
        if self.name == "muon" and key in ("eps", "ns_steps") and isinstance(value, int | float):
            return max(value, 0)
        if key == "step_sizes" and isinstance(value, tuple) and len(value) == 2:
            return max(min(value), 0), value[1]  # If the bounds cross, torch takes the upper.
        return value

    def _check_names(self, name: str) -> None:
        if self.given.get("differentiable"):
            raise Invalid("A step on the service cannot be differentiable.")
        known = [*self._service_defaults, *self.own_options]
        for key in self.given:
            if key not in (*known, *_KERNEL_CHOICES, "differentiable"):
                advice = suggestion(key, known)
                raise TypeError(f"{name} takes no option {quoted(key)}; {advice}")

    def _make_torch_optimizer(self) -> tuple[torch.optim.Optimizer | None, Document]:
        """torch's optimizer on a dummy parameter, and the given options that it does not take."""
        kind = _TORCH_CLASSES.get(self.asked)
        takes = inspect.signature(kind).parameters if kind else {}
        shared = {key: value for key, value in self.given.items() if key in takes}
        service_options = {
            k: v for k, v in self.given.items() if k in self._service_defaults and k not in takes
        }
        if kind is None:
            return None, service_options
        try:
            return kind([torch.zeros(1, 1, device="cpu")], **shared), service_options
        except ValueError as error:
            raise Invalid(f"{kind.__name__} cannot take {shared}. {error}") from None


def plain(value: Any) -> Any:
    """A value as Python numbers and tuples. Rates and betas may be tensors, and JSON has lists."""
    if type(value) in (float, bool):
        return value
    if hasattr(value, "tolist"):
        value = value.item() if value.reshape(-1).shape == (1,) else value.tolist()
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return tuple(map(plain, value)) if is_list else value


def _as_json_numbers(value: Any) -> Any:
    """Replace infinity, which JSON lacks, and booleans, which the service refuses as numbers."""
    if isinstance(value, tuple):
        return tuple(map(_as_json_numbers, value))
    if isinstance(value, float) and math.isinf(value):
        return math.copysign(sys.float_info.max, value)
    return int(value) if isinstance(value, bool) else value


def _without_null(key: str, value: Any) -> Any:
    """Spell out the default of `adjust_lr_fn`. In a group or a step, null means "inherit"."""
    return "original" if key == "adjust_lr_fn" and value is None else value


def _as_rows(grad: Tensor) -> Tensor:
    """A sparse gradient as whole rows.

    SparseAdam leaves every unlisted element alone, and the service can do that only for whole rows.
    """
    if grad.sparse_dim() == 1:
        return grad
    grad = grad.coalesce()
    rows, values = torch.unique_consecutive(grad.indices()[:1]), grad.values()
    if not grad.ndim or values.numel() != len(rows) * math.prod(grad.shape[1:]):
        raise Invalid("sparseadam needs whole rows, and this gradient is sparse by element.")
    values = values.reshape(len(rows), *grad.shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, grad.shape, check_invariants=False)
