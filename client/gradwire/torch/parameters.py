"""Which of an optimizer's parameters its session holds, and under what names."""

import operator
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Layout

Group = dict[str, Any]

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class ParamSet:
    """The parameters that are in the session, each once and in torch's order.

    `belongs` picks them, and if it picks none, all floats are taken. A parameter that was left out
    needs a new set as soon as it gets a gradient.
    """

    def __init__(self, groups: Sequence[Group], belongs: Callable[[Tensor], bool]) -> None:
        self._listed = listed(groups)
        self._counts = [len(group["params"]) for group in groups]
        has_none = not any(map(belongs, self._listed))
        self.params: list[Tensor] = []
        self.names_by_group: list[list[str]] = [[] for _ in groups]
        self.group_of: list[int] = []
        self._left_out: list[Tensor] = []
        shapes = {}
        for group, name, param in _named(groups):
            if belongs(param) or (has_none and is_float(param)):
                check_kind(name, param)
                self.params.append(param)
                self.group_of.append(group)
                self.names_by_group[group].append(name)
                shapes[name] = tuple(param.shape)
            else:
                self._left_out.append(param)
        if not self.params:
            raise Invalid("None of the parameters holds real floating-point numbers.")
        self.layout = Layout(shapes, _dtype_for(self.params))

    def match(self, groups: Sequence[Group]) -> bool:
        """Whether the groups still list the same parameters, and none left out has a gradient."""
        params = [group["params"] for group in groups]
        return (
            list(map(len, params)) == self._counts
            and all(map(operator.is_, chain.from_iterable(params), self._listed))
            and all(param.grad is None for param in self._left_out)
        )

    def fit_layout(self) -> bool:
        """Whether the parameters still have their shapes, and need no wider float type."""
        shapes = [param.shape for param in self.params]
        return shapes == self.layout.shapes and self.layout.dtype >= _dtype_for(self.params)

    def leave_out(self, params: Container[Tensor]) -> bool:
        """Whether any of `params` is in a group but was left out of this set."""
        return any(param in params for param in self._left_out)

    def refuse_overlaps(self) -> None:
        """Refuse parameters that share memory, since each would overwrite the other's update."""
        named = zip(self.layout.names, self.params, strict=True)
        spans = sorted(_Span.of(name, param) for name, param in named if param.numel())
        for first, second in pairwise(spans):
            interleaved = first.has_gaps and second.has_gaps and first.start != second.start
            if first.device == second.device and second.start < first.stop and not interleaved:
                raise Invalid(
                    f"The parameters {quoted(first.name)} and {quoted(second.name)} share memory. "
                    "Tie weights by assigning the Parameter itself: `b.weight = a.weight`."
                )


class _Span(NamedTuple):
    """The addresses from a tensor's first value to the end of its last."""

    device: str
    start: int
    stop: int
    has_gaps: bool
    name: str

    @classmethod
    def of(cls, name: str, param: Tensor) -> "_Span":
        last = sum((size - 1) * by for size, by in zip(param.shape, param.stride(), strict=True))
        start, extent = param.data_ptr(), (last + 1) * param.itemsize
        return cls(str(param.device), start, start + extent, extent > param.nbytes, name)


def listed(groups: Sequence[Group]) -> list[Any]:
    """The parameters as a state dict numbers them."""
    return [param for group in groups for param in group["params"]]


def by_name(groups: Sequence[Group]) -> dict[str, Tensor]:
    return {name: param for _, name, param in _named(groups)}


def is_trained(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def is_float(param: Tensor) -> bool:
    return param.dtype in _FLOATS


def _named(groups: Sequence[Group]) -> Iterator[tuple[int, str, Tensor]]:
    """Each distinct parameter with its group's index and its name.

    One without a name goes by its number, and one whose name is taken gets its number appended.
    """
    seen: set[Tensor] = set()
    taken: set[str] = set()
    number = 0
    for place, group in enumerate(groups):
        names = iter(group.get("param_names", ()))
        for param in group["params"]:
            name = next(names, "") or str(number)
            while name in taken:
                name += f".{number}"
            number += 1
            if param not in seen:
                seen.add(param)
                taken.add(name)
                yield place, name, param


def check_kind(name: str, param: Tensor) -> None:
    if torch.nn.parameter.is_lazy(param) or param.is_meta:
        fault = "has no values yet. Materialize the model first"
    elif param.dtype not in _FLOATS:
        fault = f"is {param.dtype}. Use float64, float32, float16 or bfloat16"
    elif param.layout != torch.strided or type(param.data) is not Tensor:
        fault = "is sparse, sharded or of a tensor subclass. Use an ordinary dense tensor"
    else:
        return
    raise Invalid(f"The parameter {quoted(name)} {fault}.")


def _dtype_for(params: Sequence[Tensor]) -> str:
    return "float64" if any(param.dtype == torch.float64 for param in params) else "float32"
