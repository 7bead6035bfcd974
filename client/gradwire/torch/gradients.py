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
from gradwire.torch.private import copy_each, uncoalesced_indices, uncoalesced_values
from gradwire.torch.windows import Window

_WORTH_A_PIECE = 1 << 16  # Bytes. A smaller gradient is quicker to copy than to wrap and send.
_WORTH_TWO_COPIES = 1 << 12
_WORTH_A_STACK = 32  # Tensors.
_ALL_DENSE = {torch.strided}


def are_dense(grads: Sequence[Tensor | None]) -> bool:
    """Whether every parameter has a gradient, and none is sparse."""
    return set(map(getattr, grads, repeat("layout"), repeat(None))) == _ALL_DENSE


def has_rows(grad: Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1


def row_indices(grad: Tensor) -> Tensor:
    """Repeats included. The client sums those in float64, which `coalesce` would not."""
    return uncoalesced_indices(grad)[0]


class Gradients:
    def __init__(self, layout: Layout, windows: Sequence[Window]) -> None:
        self._windows = windows
        self._gatherer = Gatherer(layout)
        self._on_host = None if any(w.is_staged for w in windows) else _HostPlan(layout)

    def gather(self, grads: Sequence[Any], dense: bool) -> Gathered:
        """`dense` is `are_dense(grads)`. The result may be in the staging buffer."""
        if dense and self._on_host:
            return self._on_host.gather(grads)
        return self._gatherer.gather(list(map(_leaf, grads, self._windows)))


class _HostPlan:
    """The usual step on the CPU. Wrapping a tensor for NumPy costs more than copying a small one.

    So torch copies the small gradients in a few calls, and the large are sent from their place.
    """

    def __init__(self, layout: Layout) -> None:
        self._selection = layout.everything
        is_small = layout.sizes * layout.dtype.itemsize < _WORTH_A_PIECE
        copied = np.empty(layout.size, layout.dtype)  # Takes memory only where it is used.
        self._dtype = torch.from_numpy(copied).dtype
        firsts = np.flatnonzero(~(is_small & np.append(False, is_small[:-1])))
        self._starts = layout.offsets[firsts].tolist()
        self._pieces = np.split(copied, self._starts[1:])
        self._large = [(piece, t) for piece, t in enumerate(firsts.tolist()) if not is_small[t]]

        slots = {t: slot for t, slot in layout.everything.split(copied) if is_small[t]}
        alike = defaultdict(list)
        for tensor, slot in slots.items():
            if slot.ndim and slot.nbytes < _WORTH_TWO_COPIES:
                alike[slot.shape[1:]].append(tensor)
        self._stacks = [
            _Stack({tensor: slots.pop(tensor) for tensor in tensors})
            for tensors in alike.values()
            if len(tensors) >= _WORTH_A_STACK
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
    """Tiny tensors with rows of one shape. `cat` takes a third of the time of a copy for each."""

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


def _leaf(grad: Tensor | None, window: Window) -> Array | Rows | None:
    if grad is None:
        return None
    if has_rows(grad):
        return Rows(to_array(row_indices(grad)), to_array(uncoalesced_values(grad)))
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    if window.is_staged and grad.dtype == window.host.dtype:
        grad = window.host.copy_(grad)
    return to_array(grad)
