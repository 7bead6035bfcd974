"""One AdamW update through each way of loading a kernel, in this process or in a new one.

python -m benchmarks.plumbing.loaders ours|jit|cfunc [--watch]
"""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter, sleep
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks.layouts import parameter_count
from benchmarks.two_hosts import ROOT, python_module
from gradwire.protocol.layout import Array, Layout
from gradwire_service.optim import RULES, Optimizer
from gradwire_service.optim import optimizer as optimizer_module

Update = Callable[[], object]


class Start(NamedTuple):
    ms: float  # From starting the process to the end of its first update.
    resident_mib: float
    longest_stall_ms: float | None


def ours(gradient: Array) -> tuple[Update, Array]:
    """The update, which loads its kernel when first called, and the parameters that it moves."""
    layout, rule = Layout({"w": gradient.shape}, np.float32), RULES["adamw"].model_validate({})
    optimizer = Optimizer(layout, [rule], np.zeros(1, np.int64), None)
    optimizer.replace_params(np.ones_like(gradient))
    plan = optimizer.plan(
        layout.everything, rules=[rule], rates=[rule.lr], clip_value=None, clip_factor=1.0
    )
    return partial(optimizer.apply, plan, gradient), optimizer.params


def jit(gradient: Array) -> tuple[Update, Array]:
    """A plain loop that numba can cache."""
    from benchmarks.plumbing.numba_jit import adamw

    params, means, squares = np.ones_like(gradient), *(np.zeros_like(gradient) for _ in "mv")
    return partial(adamw, params, means, squares, gradient, np.zeros(1, np.int64)), params


def _cfunc(gradient: Array) -> tuple[Update, Array]:
    """Our own kernel under numba. This replaces the loader for the rest of the process."""
    from benchmarks.plumbing.numba_cfunc import kernel

    patch.object(optimizer_module, "kernel", kernel).start()
    return ours(gradient)


_LOADERS = {"ours": ours, "jit": jit, "cfunc": _cfunc}


def random_gradient(layout: str) -> Array:
    return np.random.default_rng(0).standard_normal(parameter_count(layout), np.float32)


def start(loader: str, cache: str, *, watch: bool = False) -> Start:
    """Run a new process up to its first update. With `watch`, it also measures stalls."""
    command = python_module(__name__, loader, *["--watch"] * watch)
    variables = os.environ | {"GRADWIRE_KERNEL_CACHE": cache, "NUMBA_CACHE_DIR": cache}
    began = perf_counter()
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE) as child:
        report = child.stdout.readline()
        ms = 1000 * (perf_counter() - began)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return Start(ms, *json.loads(report))


def _longest_stall_ms(work: Update) -> float:
    """The longest that this thread takes over a 1 ms sleep, while another does `work`."""
    longest, before = 0.0, perf_counter()
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        while not (longest and working.done()):
            sleep(0.001)
            now = perf_counter()
            longest, before = max(longest, now - before), now
    working.result()
    return 1000 * longest


def main(loader: str, *flags: str) -> None:
    # numba imports SciPy if it is installed, which it need not be where the service runs.
    sys.modules["scipy"] = None
    update, _ = _LOADERS[loader](random_gradient("linear"))
    gc.freeze()  # As the service does, so that no collection walks the imported modules.
    stall = _longest_stall_ms(update) if "--watch" in flags else None
    update()
    print(json.dumps([psutil.Process().memory_info().rss / 2**20, stall]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
