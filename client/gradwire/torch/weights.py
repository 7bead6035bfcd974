"""The host's copy of the weights, which has the same bits as the service's.

It is the master weights of a bfloat16 or float16 model, and what any model is compared with to
notice that something else changed it.
"""

import operator
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain, starmap
from typing import Any

import numpy as np
from torch import Tensor

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.layout import Array, Packed
from gradwire.stepping.receivers import InPlace
from gradwire.torch.arrays import to_array
from gradwire.torch.gradients import Gradients
from gradwire.torch.members import Members
from gradwire.torch.windows import Windows, blockwise, open_windows

_STORAGE = (Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous)


class Weights(InPlace):
    """What a step writes here goes on into the model. Use it under `torch.no_grad()`."""

    def __init__(self, members: Members, masters: Mapping[Tensor, Tensor]) -> None:
        """Starts from `masters` where they are given, and from the parameters elsewhere."""
        self.members = members
        layout = members.layout
        self._memory = bytearray(layout.nbytes)
        self.flat: Array = np.frombuffer(self._memory, layout.dtype)
        self.named = layout.split(self.flat)
        for array, param in zip(self.named.values(), members.params, strict=True):
            array[...] = to_array(masters.get(param, param))
        super().__init__(layout, list(self.named.values()))
        self.moved = True
        """False if the parameters that last replaced these were the same."""
        self._open()

    def follow_storage(self) -> bool:
        """Keep up with `model.to(...)` and `p.data = ...`. False if the layout no longer fits."""
        if self._storage == self._storage_now():
            return True
        if not self.members.fit_layout():
            return False
        self._open()
        return True

    def are_intact(self, rows: Mapping[int, Tensor]) -> bool:
        """Whether the model is as it was left. Of the tensors in `rows`, only those are read."""
        if not rows:
            return self._windows.are_intact()
        each = self._windows.each
        others = Windows([window for place, window in enumerate(each) if place not in rows])
        return others.are_intact() and all(each[p].rows_are_intact(rows[p]) for p in rows)

    def with_changes(self, base: Mapping[str, Array]) -> Array:
        """A flat copy of `base`, but with the values that were changed in the model."""
        changed = np.empty_like(self.flat)
        self._windows.fetch()
        for window, (name, into) in zip(
            self._windows.each, self._layout.split(changed).items(), strict=True
        ):
            into[...] = base[name]
            window.copy_changes(into)
        return changed

    def checksum(self) -> int:
        """Of the model's own values, whether or not it is intact."""
        self._windows.fetch()
        checksum = 0
        for window in self._windows.each:
            checksum = zlib.crc32(window.host_bytes, checksum)
        return checksum

    def replace(self, values: Array) -> None:
        deque(self.writes(Packed(self._layout.everything, values), replace=True), 0)

    def writes(self, packed: Packed, replace: bool) -> Iterable[Any]:
        selection, values = packed
        if values is self._inbox and self._usual_writes and not replace:
            self._windows.tell_autograd()
            return starmap(operator.call, self._usual_writes)
        if selection.is_everything and replace:
            self.moved = not self._memory.startswith(as_bytes(values))
            return chain(map(np.copyto, (self.flat,), (values,)), self._windows.writes())
        if selection.is_everything:
            return chain(map(operator.iadd, (self.flat,), (values,)), self._windows.writes())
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
        self._windows = Windows(open_windows(self.members.params, self._layout, self._memory))
        self._usual_writes = blockwise(self._windows.each, self.flat, self._inbox)
        self.gradients = Gradients(self._layout, self._windows.each)
        self._staged = [window.param for window in self._windows.each if window.is_staged]
        self._storage = self._storage_now()

    def _storage_now(self) -> list[list[Any]]:
        # Nothing here holds on to a staged tensor's memory, so another type may reuse its address.
        types = [param.dtype for param in self._staged]
        return [types, *[list(map(read, self.members.params)) for read in _STORAGE]]
