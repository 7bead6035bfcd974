"""Large work leaves the event loop; small work is quicker than the trip to a thread."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar, TypeVarTuple
from weakref import WeakSet

from gradwire_service import optim
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import LARGE

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

_with_kernels: WeakSet[Setup] = WeakSet()


async def offload(nbytes: int, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """`nbytes` is how much memory the work goes through."""
    if nbytes < LARGE:
        return work(*arguments)
    return await asyncio.to_thread(_run, partial(work, *arguments))


def _run(work: Callable[[], T]) -> T:
    """On its way out of a thread, one of these would hang the await, and one lose its traceback."""
    try:
        return work()
    except (StopIteration, TimeoutError) as error:
        raise RuntimeError("Work on a thread failed.") from error


async def load_kernels(setup: Setup) -> None:
    """Call this before the machine uses a setup, or it might block on the compiler."""
    if setup not in _with_kernels:
        if not optim.kernels_loaded(setup.rules, setup.layout.dtype):
            await asyncio.to_thread(optim.load_kernels, setup.rules, setup.layout.dtype)
        for codec in setup.wiring.codecs:
            if not codec.is_loaded:
                await asyncio.to_thread(codec.load)
        _with_kernels.add(setup)
