"""Large arrays whose memory is used again: touching fresh pages costs more than filling them."""

import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

from gradwire.protocol.layout import Array

_SMALLEST_POOLED = 1 << 17
_FEWEST_KEPT, _MOST_BYTES_KEPT = 4, 128 << 20
_spare: deque[Array] = deque(maxlen=64)


def empty(size: int, dtype: DTypeLike = np.uint8) -> Array:
    """Like `np.empty`. The memory is lent again only once no view of it is left anywhere."""
    nbytes = size * np.dtype(dtype).itemsize
    if nbytes < _SMALLEST_POOLED:
        return np.empty(size, dtype)
    memory = _take(nbytes)
    # Through a memoryview, so that NumPy makes `array`, not `memory`, the base of every view.
    array = np.frombuffer(memory.data, dtype)
    weakref.finalize(array, _spare.append, memory).atexit = False
    return array


def release() -> None:
    """Give the spare memory back to the system."""
    _spare.clear()


def as_bytes(array: Array) -> memoryview:
    """A contiguous array's memory, in the one form that every socket and library reads whole."""
    return array.reshape(-1).view(np.uint8).data


def _take(nbytes: int) -> Array:
    # Only atomic deque calls: finalizers run on any thread, and in the middle of this loop.
    # The latest is taken first, as it may still be in the processor's cache.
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
