"""A torch module as the model of local training rounds."""

import operator
from collections.abc import Container, Hashable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.local_rounds.model import (
    Model,
    changed_shape,
    checked_patterns,
    is_matched,
    patterns_to_average,
)
from gradwire.protocol.errors import Invalid, quoted
from gradwire.torch.arrays import to_array
from gradwire.torch.parameters import check_kind, is_float
from gradwire.torch.private import registries_of

_values = operator.methodcaller("values")
_STORAGE = (Tensor.data_ptr, Tensor.stride, operator.attrgetter("shape", "dtype", "requires_grad"))


class ModuleModel(Model):
    """Shares the parameters that train, and averages the float buffers of the state dict.

    A tied tensor is shared once, under its first name. Frozen parameters are left out, unless
    `buffers` names them or all are frozen. Buffers that are not finite, such as a mask, are left
    out too.
    """

    source: nn.Module

    def __init__(self, module: nn.Module, buffers: str | Iterable[str]) -> None:
        self.source = module
        tensors = _tensors_of(module)
        patterns = checked_patterns(buffers, tensors)
        self._shapes: dict[str, torch.Size] = {}
        self._tied: dict[str, str] = {}
        """Maps each further name of a tied tensor to its first name."""
        first_names: dict[Hashable, str] = {}
        for name in _shared_names(module, tensors, patterns):
            first = first_names.setdefault(_memory_of(tensors[name]), name)
            if first == name:
                self._shapes[name] = tensors[name].shape
            else:
                self._tied[name] = first
        self.names = list(self._shapes)
        self.averaged = patterns_to_average(patterns, self._shapes)
        self.averaged += [
            name
            for name in self.names
            if not isinstance(tensors[name], nn.Parameter) and not is_matched(name, self.averaged)
        ]
        self._snapshot: _TensorSnapshot | None = None
        self.refresh()

    def refresh(self, places: Container[int] | None = None) -> None:
        if self._snapshot and self._snapshot.is_current():
            return
        self._snapshot, tensors = None, _tensors_of(self.source)
        self._check(tensors)
        shared = [tensors[name] for name in self.names]
        # A tensor on a device is read into a copy on the host, and written back from that.
        hosts = [t if _is_on_host(t) else torch.empty_like(t, device="cpu") for t in shared]
        on_devices = [place for place, tensor in enumerate(shared) if tensor is not hosts[place]]
        copies = [(shared[p], hosts[p]) for p in on_devices if places is None or p in places]
        for tensor, host in copies:
            host.copy_(tensor.detach())
        for name, first in self._tied.items():
            if _memory_of(tensors[name]) != _memory_of(tensors[first]):
                _check_still_equal(tensors, name, first)
                copies.append((tensors[name], tensors[first]))
        self.arrays = list(map(to_array, hosts))
        self.types = [array.dtype for array in self.arrays]
        self.frozen = [
            place
            for place, tensor in enumerate(shared)
            if not tensor.requires_grad and isinstance(tensor, nn.Parameter)
        ]
        self._shared = shared + [tensors[name] for name in self._tied]
        self._copies = [to.detach() for to, _ in copies], [of.detach() for _, of in copies]
        # Only without copies are `arrays` the tensors' own memory, which stays current.
        if not (copies or on_devices):
            self._snapshot = _TensorSnapshot(self.source, self._shared, tensors.values())

    def write_back(self) -> Iterable[Any]:
        # Autograd cannot see writes through NumPy. Tell it, so that it refuses a graph of the old
        # weights.
        torch.autograd.graph.increment_version(self._shared)
        return map(Tensor.copy_, *self._copies)

    def pack(self, file: bytes) -> Tensor:
        """A tensor. `torch.save` writes bytes as text: slowly, 50% larger, and up to 4 GiB."""
        return torch.frombuffer(bytearray(file), dtype=torch.uint8)

    def _check(self, tensors: Mapping[str, Tensor]) -> None:
        for name in chain(self._shapes, self._tied):
            if (tensor := tensors.get(name)) is None:
                raise Invalid(f"The model no longer has a tensor named {quoted(name)}.")
            if tensor.shape != (shape := self._shapes[self._tied.get(name, name)]):
                raise changed_shape(name, tensor.shape, shape)
            if not is_float(tensor) or tensor.is_meta:
                check_kind(name, tensor)
        for name in sorted(tensors.keys() - self._shapes.keys() - self._tied.keys()):
            if _trains(tensors[name]):
                raise Invalid(
                    f"The parameter {quoted(name)} trains, but was frozen or absent when "
                    "LocalRounds was made, so it is not shared. Freeze it only after that."
                )


class _TensorSnapshot:
    """Records a module's tensors and their storage, to tell quickly whether any was rebound."""

    def __init__(self, module: nn.Module, shared: list[Tensor], every: Iterable[Tensor]) -> None:
        self._parts, self._shared = list(module.modules()), shared
        self._frozen = [t for t in every if isinstance(t, nn.Parameter) and not t.requires_grad]
        self._members, self._storage = self._members_now(), self._storage_now()

    def is_current(self) -> bool:
        members = self._members_now()
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and self._storage_now() == self._storage
            and not any(map(operator.attrgetter("requires_grad"), self._frozen))
        )

    def _members_now(self) -> list[Any]:
        registries = chain.from_iterable(map(registries_of, self._parts))
        return list(chain.from_iterable(map(_values, filter(None, registries))))

    def _storage_now(self) -> list[list[Any]]:
        return [list(map(read, self._shared)) for read in _STORAGE]


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers under all their names, in the order of a state dict."""
    return {
        f"{path}.{name}" if path else name: tensor
        for path, part in module.named_modules(remove_duplicate=False)
        for name, tensor in chain(
            part.named_parameters(recurse=False, remove_duplicate=False),
            part.named_buffers(recurse=False, remove_duplicate=False),
        )
    }


def _shared_names(
    module: nn.Module, tensors: Mapping[str, Tensor], patterns: Iterable[str]
) -> Iterable[str]:
    named = set(patterns)
    is_all_frozen = not any(map(_trains, tensors.values()))
    persistent = set(map(id, module.state_dict(keep_vars=True).values()))
    for name, tensor in tensors.items():
        is_usual = is_all_frozen if isinstance(tensor, nn.Parameter) else id(tensor) in persistent
        is_dense_float = is_float(tensor) and tensor.layout == torch.strided
        if _trains(tensor) or (is_dense_float and (is_usual or is_matched(name, named))):
            check_kind(name, tensor)
            if _trains(tensor) or tensor.isfinite().all():
                yield name


def _trains(tensor: Tensor) -> bool:
    return tensor.requires_grad and isinstance(tensor, nn.Parameter)


def _memory_of(tensor: Tensor) -> Hashable:
    """A key that is equal for two tensors that view the same memory in the same way."""
    if not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _is_on_host(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _check_still_equal(tensors: Mapping[str, Tensor], name: str, first: str) -> None:
    """Raise if two tensors that were tied now differ.

    `load_state_dict(assign=True)` and `to` can untie tensors, and training then moves them apart.
    """
    if not torch.equal(tensors[first], tensors[name].to(tensors[first])):
        raise Invalid(
            f"{quoted(name)} was tied to {quoted(first)}, and now has values of its own. "
            "Tie them again after loading or moving the model."
        )
