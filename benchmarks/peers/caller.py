"""The caller's side of a step. It needs only NumPy, so dozens of processes can each hold one."""

from collections.abc import Callable

import numpy as np

from benchmarks.layouts import LAYOUTS

Arrays = list[np.ndarray]


def random_arrays(layout: str) -> Arrays:
    rng = np.random.default_rng()
    return [rng.standard_normal(shape, np.float32) for shape in LAYOUTS[layout].values()]


class Caller:
    """Holds a model's parameters and gradients, and sends them one by one or `packed` into one."""

    def __init__(self, layout: str, packed: bool) -> None:
        self.params, self.grads = random_arrays(layout), random_arrays(layout)
        self._packed = packed
        self._flat_params = [param.ravel() for param in self.params]
        self._flat_grads = [grad.ravel() for grad in self.grads]
        ends = np.cumsum([grad.size for grad in self.grads]).tolist()
        self._spans = [slice(*span) for span in zip([0, *ends], ends, strict=False)]
        self._buffer = np.empty(ends[-1], np.float32)

    def message(self) -> Arrays:
        return [np.concatenate(self._flat_grads, out=self._buffer)] if self._packed else self.grads

    def load(self, reply: Arrays) -> None:
        if self._packed:
            for param, span in zip(self._flat_params, self._spans, strict=True):
                param[:] = reply[0][span]
        else:
            for param, new in zip(self.params, reply, strict=True):
                param[...] = new

    def step(self, exchange: Callable[[Arrays], Arrays]) -> None:
        self.load(exchange(self.message()))
