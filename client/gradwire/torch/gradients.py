"""From the parameters' `grad` to the values that a step sends."""

from collections.abc import Sequence
from itertools import compress, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.protocol.layout import Array, Layout, Rows
from gradwire.stepping.gathering import Gathered, Gatherer
from gradwire.torch.arrays import to_array
from gradwire.torch.windows import Window

_WORTH_A_PIECE = 1 << 16  # Bytes. A smaller gradient is quicker to copy than to wrap and send.
_ALL_DENSE = {torch.strided}


def are_dense(grads: Sequence[Tensor | None]) -> bool:
    """Whether every parameter has a gradient, and none is sparse."""
    return set(map(getattr, grads, repeat("layout"), repeat(None))) == _ALL_DENSE


def has_rows(grad: Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1


def row_indices(grad: Tensor) -> Tensor:
    """Repeats included. The client sums those in float64, which `coalesce` would not."""
    return grad._indices()[0]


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

    So torch copies all small gradients in one call, and the large ones are sent from their place.
    """

    def __init__(self, layout: Layout) -> None:
        self._selection = layout.everything
        is_small = layout.sizes * layout.dtype.itemsize < _WORTH_A_PIECE
        self._is_small = is_small.tolist()
        copied = np.empty(layout.size, layout.dtype)  # Takes memory only where it is used.
        self._dtype = torch.from_numpy(copied).dtype
        slots = compress(layout.split(copied).values(), self._is_small)
        self._slots = list(map(torch.from_numpy, slots))
        firsts = np.flatnonzero(~(is_small & np.append(False, is_small[:-1])))
        self._starts = layout.offsets[firsts].tolist()
        self._pieces = np.split(copied, self._starts[1:])
        self._large = [(piece, t) for piece, t in enumerate(firsts.tolist()) if not is_small[t]]

    def gather(self, grads: Sequence[Tensor]) -> Gathered:
        if self._slots:
            torch._foreach_copy_(self._slots, list(compress(grads, self._is_small)))
        pieces = self._pieces.copy()
        for piece, tensor in self._large:
            grad = grads[tensor]
            pieces[piece] = to_array(
                grad if grad.dtype == self._dtype else grad.to(self._dtype)
            ).ravel()
        return Gathered(self._selection, pieces, self._starts)


def _leaf(grad: Tensor | None, window: Window) -> Array | Rows | None:
    if grad is None:
        return None
    if has_rows(grad):
        return Rows(to_array(row_indices(grad)), to_array(grad._values()))
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    if window.is_staged and grad.dtype == window.host.dtype:
        grad = window.host.copy_(grad)
    return to_array(grad)
