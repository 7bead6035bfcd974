"""torch's own AdamW in the caller's process, for scale."""

from collections.abc import Iterable
from functools import partial

import torch

from benchmarks.peers.adamw import thread_counts, to_tensors
from benchmarks.peers.caller import random_arrays
from benchmarks.timing import mean_ms


def step_ms(layout: str, seconds: float, *, fused: bool | None, threads: int) -> float:
    torch.set_num_threads(threads)
    params, grads = to_tensors(random_arrays(layout)), to_tensors(random_arrays(layout))
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return mean_ms(torch.optim.AdamW(params, fused=fused).step, seconds)


def _best_ms(layouts: Iterable[str], seconds: float, *, fused: bool | None) -> dict[str, float]:
    return {
        layout: min(step_ms(layout, seconds, fused=fused, threads=n) for n in thread_counts())
        for layout in layouts
    }


default_ms = partial(_best_ms, fused=None)
fused_ms = partial(_best_ms, fused=True)
