"""From the parameters' `grad` to the values that a step sends."""

import operator
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.layout import Array, Layout, Rows
from gradwire.stepping.gathering import Gathered, Gatherer
from gradwire.torch.arrays import to_array
from gradwire.torch.param_views import ParamView
from gradwire.torch.private import copy_each, uncoalesced_indices, uncoalesced_values

_SMALLEST_UNCOPIED = 1 << 16  # Bytes. Smaller gradients are faster to copy than to wrap and send.
_LARGEST_STACKED = 1 << 12
_FEWEST_STACKED = 32  # Tensors.
_ALL_DENSE = {torch.strided}


def are_dense(grads: Sequence[Tensor | None]) -> bool:
    """Whether every parameter has a gradient, and none is sparse."""
    return set(map(getattr, grads, repeat("layout"), repeat(None))) == _ALL_DENSE


def has_rows(grad: Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1


def row_indices(grad: Tensor) -> Tensor:
    """The row numbers, with repeats. The client sums repeats in float64, unlike `coalesce`."""
    return uncoalesced_indices(grad)[0]


class Gradients:
    """Collects the parameters' gradients on the host, without changing them."""

    def __init__(self, layout: Layout, views: Sequence[ParamView]) -> None:
        self._views = views
        self._gatherer = Gatherer(layout)
        self._on_host = None if any(w.is_staged for w in views) else _CpuGatherPlan(layout)

    def gather(self, grads: Sequence[Any], dense: bool) -> Gathered:
        """`dense` is `are_dense(grads)`. The result may be in the staging buffer."""
        if dense and self._on_host:
            return self._on_host.gather(grads)
        return self._gatherer.gather(list(map(_leaf, grads, self._views)))


class _CpuGatherPlan:
    """The fast path, for dense gradients on the CPU.

    Wrapping a tensor for NumPy costs more than copying a small one. So torch copies the small
    gradients in a few calls, and the large ones are sent from their own memory.
    """

    def __init__(self, layout: Layout) -> None:
        self._selection = layout.everything
        is_small = layout.sizes * layout.dtype.itemsize < _SMALLEST_UNCOPIED
        copied = np.empty(layout.size, layout.dtype)  # Takes memory only where it is used.
        self._dtype = torch.from_numpy(copied).dtype
        firsts = np.flatnonzero(~(is_small & np.append(False, is_small[:-1])))
        self._starts = layout.offsets[firsts].tolist()
        self._pieces = np.split(copied, self._starts[1:])
        self._large = [(piece, t) for piece, t in enumerate(firsts.tolist()) if not is_small[t]]

        slots = {t: slot for t, slot in layout.everything.split(copied) if is_small[t]}
        alike = defaultdict(list)
        for tensor, slot in slots.items():
            if slot.ndim and slot.nbytes < _LARGEST_STACKED:
                alike[slot.shape[1:]].append(tensor)
        self._stacks = [
            _Stack({tensor: slots.pop(tensor) for tensor in tensors})
            for tensors in alike.values()
            if len(tensors) >= _FEWEST_STACKED
        ]
        self._others, self._slots = list(slots), list(map(torch.from_numpy, slots.values()))

    def gather(self, grads: Sequence[Tensor]) -> Gathered:
        for stack in self._stacks:
            stack.copy(grads)
        if self._slots:
            copy_each(self._slots, [grads[tensor] for tensor in self._others])
        pieces = self._pieces.copy()
        for piece, tensor in self._large:
            if (grad := grads[tensor]).dtype != self._dtype:
                grad = grad.to(self._dtype)
            pieces[piece] = to_array(grad).ravel()
        return Gathered(self._selection, pieces, self._starts)


class _Stack:
    """Copies tiny tensors with rows of one shape. `cat` takes a third of the time of copies."""

    def __init__(self, slots: Mapping[int, Array]) -> None:
        self._pick = operator.itemgetter(*slots)
        stacked = np.concatenate(list(slots.values()))
        parts = np.split(stacked, np.cumsum([len(slot) for slot in slots.values()])[:-1])
        self._stacked = torch.from_numpy(stacked)
        self._parts = list(map(as_bytes, parts))
        self._slots: list[Any] = list(map(as_bytes, slots.values()))

    def copy(self, grads: Sequence[Tensor]) -> None:
        torch.cat(self._pick(grads), out=self._stacked)
        deque(map(operator.setitem, self._slots, repeat(slice(None)), self._parts), 0)


def _leaf(grad: Tensor | None, view: ParamView) -> Array | Rows | None:
    if grad is None:
        return None
    if has_rows(grad):
        return Rows(to_array(row_indices(grad)), to_array(uncoalesced_values(grad)))
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    if view.is_staged and grad.dtype == view.host.dtype:
        grad = view.host.copy_(grad)
    return to_array(grad)
