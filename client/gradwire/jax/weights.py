"""Weights for a model that cannot be written to, and changes only by adding updates."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.layout import Array, Layout, Packed, Selection
from gradwire.weights import Tensors, Weights


class CallerWeights(Weights):
    """Turns changes to the session's weights into updates for the caller to add.

    Usually the updates are the service's deltas. Where the caller holds other bits than the
    session, as in a narrower float type, they are the difference between the two, so small changes
    still add up.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.given: Tensors | None = None
        """The parameters that the caller passed to the call in progress."""
        self.held: Tensors = {}
        """What the caller should hold, for the tensors where that may not be the session's."""
        self.deltas: Array | None = None
        """The deltas that have been added to this copy, until they are returned to the caller."""
        self._byte_offsets = (layout.offsets * layout.dtype.itemsize).tolist()

    def read(self) -> Tensors:
        return self._expected if self.given is None else self.given

    def copies_into_model(self) -> Iterable[Any]:
        return ()

    def are_intact(self) -> bool:
        return self.given is None or self.are_expected(self.given)

    def are_expected(self, params: Tensors) -> bool:
        """Whether these are what the caller has if it has only added the updates."""
        arrays: list[Any] = list(map(params.__getitem__, self.layout.names))
        is_plain = not self.held and all(array.dtype == self.layout.dtype for array in arrays)
        if is_plain and all(map(self.memory.startswith, arrays, self._byte_offsets)):
            return True
        expected = self._expected
        return all(
            np.array_equal(array, expected[name].astype(array.dtype, copy=False))
            for name, array in params.items()
        )

    def changes_over(self, base: Tensors) -> Array:
        return self._merge(base, self._expected)

    def delta_buffer(self, selection: Selection) -> Array:
        """New memory each time, since the deltas in it go to the caller."""
        return buffers.empty(selection.size, self.layout.dtype)

    def writes(self, packed: Packed, replace: bool) -> Iterable[Any]:
        if replace:
            self._keep(self.named)
            return super().writes(packed, replace)
        deltas = [_dense(packed)]
        return chain(
            map(operator.iadd, [self.flat], deltas), map(setattr, [self], ["deltas"], deltas)
        )

    def hold(self, values: Tensors) -> None:
        """Note that the caller holds these, as nearly as its float types can."""
        model = self.read()
        cast = {name: array.astype(model[name].dtype, copy=False) for name, array in values.items()}
        self.held = {
            name: array.copy()
            for name, array in cast.items()
            if self.deltas is not None or not _is_same(array, self.named[name])
        }

    def expect(self, like: Tensors) -> None:
        """Prepare for a step whose updates will have the names and dtypes in `like`."""
        dtype = self.layout.dtype
        self._keep(name for name in self.named if name not in like or like[name].dtype != dtype)

    def updates(self, like: Tensors) -> tuple[Tensors, Tensors]:
        """The updates that the caller must add, and the value of `held` once it has added them."""
        deltas = np.zeros_like(self.flat) if self.deltas is None else self.deltas
        updates, held, model = self.layout.split(deltas), dict(self.held), self.read()
        for name in self.held.keys() & like.keys():
            before, theirs = held[name].astype(model[name].dtype, copy=False), self.named[name]
            with np.errstate(over="ignore"):
                wanted = theirs.astype(before.dtype, copy=False)
                updates[name] = np.asarray(wanted - before, like[name].dtype)
            held[name] = np.asarray(before + updates[name], before.dtype)
            if _is_same(held[name], theirs):
                del held[name]
        return {name: updates[name] for name in like}, held

    @property
    def _expected(self) -> Tensors:
        return {**self.named, **self.held}

    def _keep(self, names: Iterable[str]) -> None:
        """Copy what the caller holds of these tensors, before the session's values change."""
        copies = {name: self.named[name].copy() for name in names if name not in self.held}
        self.held = {**self.held, **copies}


def _is_same(array: Array, other: Array) -> bool:
    return array.dtype == other.dtype and np.array_equal(array, other)


def _dense(packed: Packed) -> Array:
    selection, values = packed
    if selection.is_everything:
        return values
    flat = np.zeros(selection.layout.size, values.dtype)
    tensors = list(selection.layout.split(flat).values())
    for tensor, view in selection.split(values):
        tensors[tensor][selection.rows.get(tensor, ...)] = view
    return flat
