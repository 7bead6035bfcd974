"""The server's side of a step, the same behind torch RPC and Ray."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product

import torch

from benchmarks.layouts import LAYOUTS, Shape, parameter_count
from benchmarks.peers.caller import Arrays, Caller
from benchmarks.timing import mean_ms

Tensors = list[torch.Tensor]

# Ray lends out read-only arrays. The optimizer only reads them, so a copy would be wasted.
warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def to_tensors(arrays: Arrays) -> Tensors:
    return [torch.from_numpy(array) for array in arrays]


def to_arrays(tensors: Tensors) -> Arrays:
    return [tensor.numpy() for tensor in tensors]


def thread_counts() -> set[int]:
    return {1, len(os.sched_getaffinity(0))}


class AdamW:
    """Parameters and torch's fused AdamW: gradients in, new parameters out."""

    def reset(self, layout: str, packed: bool, threads: int = 1) -> None:
        shapes: list[Shape] = (
            [(parameter_count(layout),)] if packed else [*LAYOUTS[layout].values()]
        )
        self._params = [torch.randn(shape) for shape in shapes]
        self._optimizer = torch.optim.AdamW(self._params, fused=True)
        self._threads = threads

    def step(self, grads: Tensors) -> Tensors:
        # The count belongs to the calling thread, and torch RPC calls from a pool of them.
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        for param, grad in zip(self._params, grads, strict=True):
            param.grad = grad
        self._optimizer.step()
        return self._params

    def step_arrays(self, grads: Arrays) -> Arrays:
        return to_arrays(self.step(to_tensors(grads)))


def best_step_ms(
    layout: str,
    seconds: float,
    reset: Callable[[str, bool, int], object],
    exchange: Callable[[Arrays], Arrays],
) -> float:
    """A remote AdamW's best mean: packed or not, and on one thread or all."""

    def time_one(packed: bool, threads: int) -> float:
        reset(layout, packed, threads)
        return mean_ms(partial(Caller(layout, packed).step, exchange), seconds / 2)

    return min(time_one(*way) for way in product((False, True), thread_counts()))
