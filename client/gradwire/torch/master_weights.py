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
from gradwire.torch.param_views import ParamViews, blockwise, open_views
from gradwire.torch.parameters import ParamSet
from gradwire.weights import Tensors, Weights

_STORAGE = (Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous)


class MasterWeights(Weights):
    """The `Weights` of a torch model.

    Use it under `torch.no_grad()`. Call `follow_storage` after any user code has run, since that
    may have moved the parameters.
    """

    def __init__(self, param_set: ParamSet) -> None:
        super().__init__(param_set.layout)
        self.param_set = param_set
        self.rows: Mapping[int, Tensor] = {}
        """For a sparse step: the only rows that `are_intact` compares, by the tensor's place."""
        for array, param in zip(self.named.values(), param_set.params, strict=True):
            array[...] = to_array(param)
        self._fits = True
        self._open()

    def follow_storage(self) -> bool:
        """Find the parameters again after `model.to(...)` or `p.data = ...`.

        Returns False if they no longer fit the layout.
        """
        is_in_place = self._storage == self._storage_now()
        self._fits = is_in_place or self.param_set.fit_layout()
        if self._fits and not is_in_place:
            self._open()
        return self._fits

    def read(self) -> Tensors:
        self._views.fetch()
        hosts = (to_array(view.host) for view in self._views.each)
        return dict(zip(self.layout.names, hosts, strict=True))

    def copies_into_model(self) -> Iterable[Any]:
        return self._views.writes()

    def are_intact(self) -> bool:
        if not (rows := self.rows):
            return self._fits and self._views.are_intact()
        each = self._views.each
        others = ParamViews([view for place, view in enumerate(each) if place not in rows])
        return others.are_intact() and all(each[p].rows_are_intact(rows[p]) for p in rows)

    def changes_over(self, base: Tensors) -> Array:
        changed = np.empty_like(self.flat)
        self._views.fetch()
        named = self.layout.split(changed).items()
        for view, (name, into) in zip(self._views.each, named, strict=True):
            into[...] = base[name]
            view.copy_changes(into)
        return changed

    def writes(self, packed: Packed, replace: bool) -> Iterable[Any]:
        selection, values = packed
        if values is self._deltas and self._usual_writes and not replace:
            self._views.tell_autograd()
            return starmap(operator.call, self._usual_writes)
        if selection.is_everything and replace:
            self.moved = not self.memory.startswith(as_bytes(values))
            return chain(map(np.copyto, (self.flat,), (values,)), self.copies_into_model())
        if selection.is_everything:
            return chain(map(operator.iadd, (self.flat,), (values,)), self.copies_into_model())
        each, deltas = self._views.each, dict(selection.split(values))
        sparse = [
            write
            for place, indices in selection.rows.items()
            for write in each[place].row_writes(indices, deltas.pop(place))
        ]
        return chain(
            map(operator.call, sparse),
            map(operator.iadd, [self._arrays[place] for place in deltas], deltas.values()),
            ParamViews([each[place] for place in deltas]).writes(),
        )

    def _open(self) -> None:
        self.param_set.refuse_overlaps()
        self._views = ParamViews(open_views(self.param_set.params, self.layout, self.memory))
        self._usual_writes = blockwise(self._views.each, self.flat, self._deltas)
        self.gradients = Gradients(self.layout, self._views.each)
        self._staged = [view.param for view in self._views.each if view.is_staged]
        self._storage = self._storage_now()

    def _storage_now(self) -> list[list[Any]]:
        # Compare the dtypes of staged tensors too. Nothing here keeps their memory alive, so a
        # tensor of another dtype may get the same address.
        types = [param.dtype for param in self._staged]
        return [types, *[list(map(read, self.param_set.params)) for read in _STORAGE]]
