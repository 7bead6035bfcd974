"""Weights for a model that cannot be written to, and changes only by adding updates."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from gradwire.jax.bundles import Bundle, Bundles
from gradwire.protocol import buffers
from gradwire.protocol.layout import Array, Layout, Packed, Selection
from gradwire.weights import Tensors, Weights


class CallerWeights(Weights):
    """Turns changes to the session's weights into updates for the caller to add.

    Usually the updates are the service's deltas. Where the caller holds other bits than the
    session, as in a narrower float type, they are the difference between the two, so small changes
    still add up.

    Once a run is under way, `held` is just the tensors of other float types. Then a step works on
    whole bundles, and otherwise on each tensor.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.given: Tensors | None = None
        """The parameters that the caller passed to the call in progress."""
        self.held: Tensors = {}
        """What the caller should hold, for the tensors where that may not be the session's."""
        self.deltas: Array | None = None
        """The deltas that have been added to this copy, until they are returned to the caller."""
        self.is_bounded = False
        """Whether the session has bounds, which no update may then round past."""

    def read(self) -> Tensors:
        return self._expected if self.given is None else self.given

    def copies_into_model(self) -> Iterable[Any]:
        return ()

    def are_intact(self) -> bool:
        return self.given is None or self.are_expected(self.given)

    def are_expected(self, params: Tensors) -> bool:
        """Whether these are what the caller has if it has only added the updates."""
        if bundled := self._bundled(params):
            return all(
                self._has(bundle, values) if held is None else np.array_equal(values, held)
                for bundle, values, held in bundled
            )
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
        if not self._bundled(like):
            dtype = self.layout.dtype
            self._keep(name for name in self.named if name not in like or like[name].dtype != dtype)

    def updates(self, like: Tensors) -> tuple[Tensors, Tensors]:
        """The updates that the caller must add, and the value of `held` once it has added them."""
        deltas = np.zeros_like(self.flat) if self.deltas is None else self.deltas
        if isinstance(like, Bundles) and (bundled := self._bundled(like)):
            changes, after = [], []
            for bundle, _, before in bundled:
                if before is None:
                    changes.append(bundle.part_of(deltas))
                else:
                    changes.append(self._towards(bundle.part_of(self.flat), before, before.dtype))
                    after.append(before + changes[-1])
            others = like.bundling.without(self.layout.dtype)
            return Bundles(like.bundling, changes), Bundles(others, after)
        updates, held, model = self.layout.split(deltas), dict(self.held), self.read()
        for name in self.held.keys() & like.keys():
            before, theirs = held[name].astype(model[name].dtype, copy=False), self.named[name]
            updates[name] = self._towards(theirs, before, like[name].dtype)
            held[name] = np.asarray(before + updates[name], before.dtype)
            if _is_same(held[name], theirs):
                del held[name]
        return {name: updates[name] for name in like}, held

    def _towards(self, wanted: Array, held: Array, dtype: np.dtype[Any]) -> Array:
        """The update that takes `held` as near to `wanted` as its float type allows."""
        with np.errstate(over="ignore"):
            wanted = wanted.astype(held.dtype, copy=False)
            update = np.asarray(wanted - held, dtype)
            if not self.is_bounded:
                return update
            # `wanted` may be on a bound, so stop short of it where the sum would round past it.
            landing = np.asarray(held + update, held.dtype)
            is_past = np.where(held < wanted, landing > wanted, landing < wanted)
            return np.where(is_past, np.nextafter(update, np.zeros_like(update)), update)

    def _bundled(self, tensors: Tensors) -> list[tuple[Bundle, Array, Array | None]] | None:
        """Each bundle of `tensors`, its values, and its part of `held` if it has another dtype.

        None unless these are all the tensors, and `held` is just those of the other dtypes.
        """
        if not (isinstance(tensors, Bundles) and tensors.bundling.fits(self.layout)):
            return None
        held, dtype = self.held, self.layout.dtype
        others = tensors.bundling.without(dtype)
        if not (isinstance(held, Bundles) and held.bundling is others):
            if held.keys() != set(others.names):
                return None
            if any(held[name].dtype != tensors[name].dtype for name in held):
                return None
            self.held = held = others.join(held)
        parts = held.flat()
        return [
            (bundle, values, None if values.dtype == dtype else next(parts)[1])
            for bundle, values in tensors.flat()
        ]

    def _has(self, bundle: Bundle, values: Any) -> bool:
        """Whether these are the session's values. Comparing bytes is faster, and usually enough."""
        offset = bundle.span.start * values.itemsize
        has_bytes = bundle.mask is None and self.memory.startswith(values, offset)
        return has_bytes or np.array_equal(values, bundle.part_of(self.flat))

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
