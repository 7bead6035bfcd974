"""A round's starting point: the session's weights, which the model then trains away from."""

import operator
from collections import deque
from collections.abc import Iterable
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gradwire.adapter import Gathered, Gatherer, Weights
from gradwire.local_rounds.model import Model, is_matched
from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.layout import Array, Layout, Packed, Rows
from gradwire.stepping.replies import StepReply
from gradwire.weights import Tensors


class RoundStart(Weights):
    """The weights at which the current round began.

    `Adapter` sees this as the model. It is always intact, since training is not an outside change.
    New weights are written here and to the real model atomically, so a difference is never taken
    from the wrong start. Writing the same weights again keeps the round's training.
    """

    def __init__(self, model: Model, dtype: DTypeLike) -> None:
        shapes = {name: array.shape for name, array in model.named().items()}
        super().__init__(Layout(shapes, dtype))
        self.model = model
        self.types = model.types
        """The model's float types when the round began. A narrower one began at rounded weights."""
        self.averaged = {
            p for p, name in enumerate(model.names) if is_matched(name, model.averaged)
        }
        """The places of the tensors that are averaged, and never optimized."""
        self.is_void = False
        """Whether the round must not count, as it may have begun at other weights."""
        self.unreported: StepReply | None = None
        """From a loaded state: the reply to a `sync` that ended its round but never returned."""
        self._starts = list(self.named.values())
        self._own_types = [self.layout.dtype] * len(self.layout)
        self._flat_difference = np.empty_like(self.flat)
        self._differences = list(self.layout.split(self._flat_difference).values())
        self._gatherer = Gatherer(self.layout)
        self.copy_from_model()

    def copy_from_model(self) -> None:
        for start, array in zip(self._starts, self.model.arrays, strict=True):
            start[...] = array

    def copy_into_model(self) -> None:
        deque(self.copies_into_model(), 0)

    def resume(
        self, start: Tensors, types: list[np.dtype[Any]], trained: Tensors, is_void: bool
    ) -> None:
        """Go back to a round that began at `start`, and has changed the tensors in `trained`."""
        names = self.layout.names
        starts = [start[name] for name in names]
        values = [
            trained[name] if name in trained else start[name].astype(dtype, copy=False)
            for name, dtype in zip(names, types, strict=True)
        ]
        writes = chain(
            copies(self._starts, starts),
            copies(self.model.arrays, values),
            self.model.write_back(),
            self._set_flags(types, is_void),
        )
        deque(writes, 0)

    def trained(self) -> dict[str, Array]:
        """The model's tensors that have changed since the round began."""
        pairs = zip(self.read().items(), self.model.arrays, strict=True)
        return {
            name: array
            for (name, start), array in pairs
            if array.dtype != start.dtype or array.tobytes() != start.tobytes()
        }

    def difference(self, places: range | None = None, buffer_share: float = 1.0) -> Gathered:
        """The starting weights minus the model's, for a run of tensors or for all.

        That of averaged tensors is multiplied by `buffer_share`. The next call reuses the memory.
        """
        model, layout = self.model, self.layout
        covered = range(len(layout)) if places is None else places
        run = slice(covered.start, covered.stop)
        starts, arrays, into = self._starts[run], model.arrays[run], self._differences[run]
        if self.is_void:
            self._flat_difference[:] = 0
        elif model.types == self.types == self._own_types:
            deque(map(np.subtract, starts, arrays, into), 0)
        else:
            for start, dtype, array, out in zip(starts, self.types[run], arrays, into, strict=True):
                began_at = start.astype(dtype, copy=False).astype(array.dtype, copy=False)
                np.subtract(began_at, array, out, dtype=layout.dtype)
        if buffer_share != 1:
            for place in self.averaged.intersection(covered):
                self._differences[place] *= buffer_share
        return self._gather(covered)

    def _gather(self, covered: range) -> Gathered:
        layout, differences = self.layout, self._differences
        # A frozen tensor is skipped, as torch skips it, or the outer momentum would move it.
        idle = {p for p in self.model.frozen if p in covered and not differences[p].any()}
        if len(covered) == len(layout) and len(idle) in (0, len(layout)):
            return Gathered(layout.everything, [self._flat_difference])
        leaves: list[Any] = [None] * len(layout)
        for place in covered:
            leaves[place] = None if place in idle else differences[place]
        # A fragment's turn must count even if all of it is frozen, so send no rows of one tensor.
        if len(idle) == len(covered):
            place = max(covered, key=lambda place: differences[place].ndim)
            zeros = differences[place]
            leaves[place] = Rows(np.empty(0, np.int64), zeros[:0]) if zeros.ndim else zeros
        return self._gatherer.gather(leaves)

    def read(self) -> Tensors:
        """The starting weights, rounded to the float types in which the model got them."""
        pairs = zip(self.named.items(), self.types, strict=True)
        return {name: start.astype(dtype, copy=False) for (name, start), dtype in pairs}

    def are_intact(self) -> bool:
        return True

    def refined(self, masters: Tensors) -> Array:
        """`masters` unchanged: a checkpoint's weights start its round, whatever the model has."""
        return np.concatenate(
            [masters.get(name, start) for name, start in self.named.items()],
            axis=None,
            dtype=self.layout.dtype,
        )

    def replace(self, values: Array) -> None:
        if self.match(self.layout.split(values)):
            self.flat[:] = values
        else:
            super().replace(values)

    def writes(self, packed: Packed, replace: bool) -> Iterable[Any]:
        selection, values = packed
        if replace:
            self.moved = not self.memory.startswith(as_bytes(values))
            if not self.moved:
                return ()
            return chain(copies([self.flat], [values]), self.copies_into_model())
        if selection.is_everything:  # One addition, and not one for each tensor.
            return chain(map(operator.iadd, (self.flat,), (values,)), self.copies_into_model())
        return super().writes(packed, replace)

    def copies_into_model(self) -> Iterable[Any]:
        model = self.model
        writes = copies(model.arrays, self._starts)
        return chain(writes, model.write_back(), self._set_flags(model.types, False))

    def _set_flags(self, types: list[np.dtype[Any]], is_void: bool) -> Iterable[None]:
        return map(setattr, (self, self), ("types", "is_void"), (types, is_void))


def copies(targets: list[Array], sources: list[Array]) -> Iterable[Any]:
    return map(operator.setitem, targets, repeat(...), sources)  # type: ignore[arg-type]
