"""The host's copy of a torch model's weights, with quick ways to compare and to write them."""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain, starmap
from typing import Any

import numpy as np
from torch import Tensor

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.layout import Array, Packed
from gradwire.torch.arrays import to_array
from gradwire.torch.gradients import Gradients
from gradwire.torch.members import Members
from gradwire.torch.windows import Windows, blockwise, open_windows
from gradwire.weights import Tensors, Weights

_STORAGE = (Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous)


class MasterWeights(Weights):
    """Use it under `torch.no_grad()`, and call `follow_storage` after any code of the user's."""

    def __init__(self, members: Members) -> None:
        super().__init__(members.layout)
        self.members = members
        self.rows: Mapping[int, Tensor] = {}
        """Of the tensors at these places, `are_intact` reads only these rows."""
        for array, param in zip(self.named.values(), members.params, strict=True):
            array[...] = to_array(param)
        self._fits = True
        self._open()

    def follow_storage(self) -> bool:
        """Keep up with `model.to(...)` and `p.data = ...`. False if the layout no longer fits."""
        is_in_place = self._storage == self._storage_now()
        self._fits = is_in_place or self.members.fit_layout()
        if self._fits and not is_in_place:
            self._open()
        return self._fits

    def read(self) -> Tensors:
        self._windows.fetch()
        hosts = (to_array(window.host) for window in self._windows.each)
        return dict(zip(self.layout.names, hosts, strict=True))

    def copies_into_model(self) -> Iterable[Any]:
        return self._windows.writes()

    def are_intact(self) -> bool:
        if not (rows := self.rows):
            return self._fits and self._windows.are_intact()
        each = self._windows.each
        others = Windows([window for place, window in enumerate(each) if place not in rows])
        return others.are_intact() and all(each[p].rows_are_intact(rows[p]) for p in rows)

    def changes_over(self, base: Tensors) -> Array:
        changed = np.empty_like(self.flat)
        self._windows.fetch()
        named = self.layout.split(changed).items()
        for window, (name, into) in zip(self._windows.each, named, strict=True):
            into[...] = base[name]
            window.copy_changes(into)
        return changed

    def writes(self, packed: Packed, replace: bool) -> Iterable[Any]:
        selection, values = packed
        if values is self._inbox and self._usual_writes and not replace:
            self._windows.tell_autograd()
            return starmap(operator.call, self._usual_writes)
        if selection.is_everything and replace:
            self.moved = not self.memory.startswith(as_bytes(values))
            return chain(map(np.copyto, (self.flat,), (values,)), self.copies_into_model())
        if selection.is_everything:
            return chain(map(operator.iadd, (self.flat,), (values,)), self.copies_into_model())
        each, deltas = self._windows.each, dict(selection.split(values))
        sparse = [
            write
            for place, indices in selection.rows.items()
            for write in each[place].row_writes(indices, deltas.pop(place))
        ]
        return chain(
            map(operator.call, sparse),
            map(operator.iadd, [self._arrays[place] for place in deltas], deltas.values()),
            Windows([each[place] for place in deltas]).writes(),
        )

    def _open(self) -> None:
        self.members.refuse_overlaps()
        self._windows = Windows(open_windows(self.members.params, self.layout, self.memory))
        self._usual_writes = blockwise(self._windows.each, self.flat, self._inbox)
        self.gradients = Gradients(self.layout, self._windows.each)
        self._staged = [window.param for window in self._windows.each if window.is_staged]
        self._storage = self._storage_now()

    def _storage_now(self) -> list[list[Any]]:
        # Nothing here holds on to a staged tensor's memory, so another type may reuse its address.
        types = [param.dtype for param in self._staged]
        return [types, *[list(map(read, self.members.params)) for read in _STORAGE]]
