"""The base class through which an adapter reads and writes its model's weights."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.layout import Array, Layout, Packed
from gradwire.stepping.receivers import InPlace

Tensors = Mapping[str, Array]


class Weights(InPlace, ABC):
    """A copy of the session's weights on the host, with the same bits as the service's.

    Every change to it is also written to the model. For a model in a narrower float type, it is the
    master copy, and the model holds its rounding. Comparing the model with it shows whether
    something other than a step has changed the model.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.memory = bytearray(layout.nbytes)
        self.flat: Array = np.frombuffer(self.memory, layout.dtype)
        self.named = layout.split(self.flat)
        self.moved = True
        """False if the latest replacement of these weights left them as they were."""
        super().__init__(layout, list(self.named.values()))

    @abstractmethod
    def read(self) -> Tensors:
        """The model's values by name, in its own float types. They may be its own memory."""

    @abstractmethod
    def copies_into_model(self) -> Iterable[Any]:
        """An iterable that copies `named` into the model as it is consumed.

        If that runs no Python code, as with `map(np.copyto, ...)`, Ctrl-C cannot interrupt it.
        """

    def are_intact(self) -> bool:
        """Whether the model is as the latest write left it."""
        return self.match(self.named)

    def match(self, values: Tensors) -> bool:
        """Whether the model holds these values, as nearly as its float types can."""
        return not any(_differs(own, values[name]).any() for name, own in self.read().items())

    def refined(self, masters: Tensors) -> Array:
        """The model's values, flat, with the full precision of `masters` where they agree.

        A value of `masters` is used wherever the model holds its rounding.
        """
        fitting = {
            name: master
            for name, master in masters.items()
            if name in self.named and master.shape == self.named[name].shape
        }
        return self._merge(fitting, fitting)

    def changes_over(self, base: Tensors) -> Array:
        """`base`, flat, but with the values that the model has changed since the latest write."""
        return self._merge(base, self.named)

    def replace(self, values: Array) -> None:
        """Put these flat values here and in the model."""
        deque(self.writes(Packed(self.layout.everything, values), replace=True), 0)

    def writes(self, packed: Packed, replace: bool) -> Iterable[Any]:
        if replace:
            self.moved = not self.memory.startswith(as_bytes(packed.values))
        return chain(super().writes(packed, replace), self.copies_into_model())

    def note_dropped_gradient(self) -> None:
        """A worker's gradient was of weights that have been replaced, so it goes with no weight."""

    def _merge(self, base: Tensors, expected: Tensors) -> Array:
        """`base`, flat, with the model's values wherever the model differs from `expected`."""
        merged = np.empty_like(self.flat)
        model = self.read()
        for name, into in self.layout.split(merged).items():
            into[...] = base.get(name, model[name])
            if name in base:
                np.copyto(into, model[name], where=_differs(model[name], expected[name]))
        return merged


def _differs(own: Array, master: Array) -> Array:
    with np.errstate(over="ignore"):
        differs: Array = own != master.astype(own.dtype, copy=False)
    return differs
