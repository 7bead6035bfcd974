"""Where an adapter's parameters go: the host's copy of a session's weights, and the model."""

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
    """A copy with the same bits as the service's, whose every change goes on into the model.

    It is the master copy of a model in a narrower float type, which holds its rounding. It is also
    what a model is compared with, to notice that something other than a step has changed it.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.memory = bytearray(layout.nbytes)
        self.flat: Array = np.frombuffer(self.memory, layout.dtype)
        self.named = layout.split(self.flat)
        self.moved = True
        """False if the parameters that last replaced these were the same."""
        super().__init__(layout, list(self.named.values()))

    @abstractmethod
    def read(self) -> Tensors:
        """The model's values by name, in its own float types. They may be its own memory."""

    @abstractmethod
    def copies_into_model(self) -> Iterable[Any]:
        """Puts `named` in the model as it is iterated.

        If that runs no Python code, as with `map(np.copyto, ...)`, Ctrl-C cannot cut it in two.
        """

    def are_intact(self) -> bool:
        """Whether the model is as the latest write left it."""
        return self.match(self.named)

    def match(self, values: Tensors) -> bool:
        """Whether the model holds these values, as nearly as its float types can."""
        return not any(_differs(own, values[name]).any() for name, own in self.read().items())

    def refined(self, masters: Tensors) -> Array:
        """The model's values, flat. Where one is a master's rounding, that master instead."""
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

    def _merge(self, base: Tensors, expected: Tensors) -> Array:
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
