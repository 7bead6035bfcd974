"""A pool of large arrays. Reusing memory is faster than touching fresh pages."""

import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

from gradwire.protocol.layout import Array

_SMALLEST_POOLED = 1 << 17
_FEWEST_KEPT, _MOST_BYTES_KEPT = 4, 128 << 20
_spare: deque[Array] = deque(maxlen=256)  # A round frees every worker's gradient at once.


def empty(size: int, dtype: DTypeLike = np.uint8) -> Array:
    """Like `np.empty`. The memory returns to the pool once no view of it is left anywhere."""
    nbytes = size * np.dtype(dtype).itemsize
    if nbytes < _SMALLEST_POOLED:
        return np.empty(size, dtype)
    memory = _take(nbytes)
    # Go through a memoryview, so that NumPy makes `array`, not `memory`, the base of every view.
    # The finalizer then runs only after the last view is gone.
    array = np.frombuffer(memory.data, dtype)
    weakref.finalize(array, _spare.append, memory).atexit = False
    return array


def release() -> None:
    """Give the spare memory back to the system."""
    _spare.clear()


def as_bytes(array: Array) -> memoryview:
    """A contiguous array's memory as flat bytes, which every socket and library accepts."""
    return array.reshape(-1).view(np.uint8).data


def _take(nbytes: int) -> Array:
    """A spare buffer of exactly this size, or a new one."""
    # Use only atomic deque calls, because finalizers can run on any thread, even in the middle of
    # this loop. The newest buffer is tried first, as it may still be in the processor's cache.
    others = []
    try:
        while (memory := _spare.pop()).nbytes != nbytes:
            others.append(memory)
    except IndexError:
        memory = np.empty(nbytes, np.uint8)
    while len(others) > _FEWEST_KEPT and sum(other.nbytes for other in others) > _MOST_BYTES_KEPT:
        others.pop()
    _spare.extend(reversed(others))
    return memory
