"""Muon's Newton-Schulz iteration: by our kernel where that is faster, and otherwise by BLAS."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.layout import Array, Indices
from gradwire_service.optim.kernels import abi, machine
from gradwire_service.optim.kernels.abi import Iteration, Variant, address
from gradwire_service.optim.kernels.library import kernel, sum_of_squares

KERNEL = "newton_schulz"

# The kernel gives each matrix to one thread and needs it in cache; BLAS splits it and blocks it.
_MOST_VALUES = 1 << 22
# It pads the short side to a whole panel, which a long matrix of a row or two does not repay.
_THINNEST, _MOST_THIN_VALUES = 2, 1 << 16
# Without bfloat16 instructions, the kernel wins only where calling NumPy costs more than the sums.
_MOST_EMULATED_WORK = 1 << 17
_WORK_PER_THREAD = 1 << 22  # About 0.2 ms, which repays waking a thread.
_CACHE_LINE = 64


def _thread_count() -> int:
    """As many as BLAS would take, and limited by the same variables."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = (os.environ.get(name, "") for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"))
    return min([cores or 1, *(int(n) for n in limits if n.isdecimal() and int(n))])


THREADS = _thread_count()
_helpers = ThreadPoolExecutor(max(THREADS - 1, 1), "gradwire-muon")


def orthogonalise(values: Array, jobs: Array) -> None:
    """Overwrites each matrix in `values` that `jobs`, an array of `abi.MATRIX_JOB`, describes."""
    rows, columns = jobs["rows"], jobs["columns"]
    short, long = np.minimum(rows, columns), np.maximum(rows, columns)
    in_kernel, work = _fits_kernel(short, long), _work(short, long)
    if not in_kernel.all():
        for start, height, width, scale, iteration in jobs[~in_kernel].tolist():
            matrix = values[start : start + height * width].reshape(height, width)
            matrix[...] = _by_blas(matrix, Iteration(*iteration))
            matrix *= scale
        jobs, work = jobs[in_kernel], work[in_kernel]
    if len(jobs):
        threads = min(THREADS, len(jobs), int(work.sum()) // _WORK_PER_THREAD)
        # The largest go first, so that the threads finish together.
        _by_kernel(values, jobs[np.argsort(-work, kind="stable")] if threads > 1 else jobs, threads)


def _work(short: Indices, long: Indices) -> Indices:
    """In proportion to the kernel's multiplications."""
    work: Indices = long * np.maximum(short, abi.PANEL) ** 2
    return work


def _fits_kernel(short: Indices, long: Indices) -> Array:
    if not machine.has_bfloat16():
        return _work(short, long) <= _MOST_EMULATED_WORK
    most = np.where(short > _THINNEST, _MOST_VALUES, _MOST_THIN_VALUES)
    return long * np.maximum(short, abi.PANEL) <= most


def _by_kernel(values: Array, jobs: Array, threads: int) -> None:
    rows, columns = jobs["rows"], jobs["columns"]
    end = int((jobs["start"] + rows * columns).max())
    run, taken = kernel(Variant(KERNEL, (), values.dtype.char), end), np.zeros(1, np.int64)
    words = abi.scratch_words(rows, columns)

    def work() -> None:
        scratch = buffers.empty(4 * words + _CACHE_LINE, np.dtype(np.uint8))
        first = address(scratch, scratch.dtype, 0)
        matrices = address(values, values.dtype, end, written=True), jobs.ctypes.data, len(jobs)
        run(*matrices, address(taken, taken.dtype, 1), first + -first % _CACHE_LINE)

    helping = [_helpers.submit(work) for _ in range(threads - 1)]
    work()
    for helper in helping:
        if not helper.cancel():  # One that has not begun has nothing left to do.
            helper.result()


def _by_blas(matrix: Array, iteration: Iteration) -> Array:
    a, b, c, eps, steps = iteration
    rounded = _as_bfloat16(matrix)
    norm = _as_bfloat16(max(math.sqrt(sum_of_squares(rounded, 0, rounded.size)), eps))
    tall = matrix.shape[0] > matrix.shape[1]
    x = _as_bfloat16((rounded.T if tall else rounded) / (norm or 1))
    for _ in range(steps):
        gram = _as_bfloat16(x @ x.T)
        x = _as_bfloat16(a * x + _as_bfloat16(b * gram + c * (gram @ gram)) @ x)
    return x.T if tall else x


def _as_bfloat16(values: Array | float) -> Array:
    """Rounds where torch does, since its iteration runs in bfloat16."""
    return np.asarray(values, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)
