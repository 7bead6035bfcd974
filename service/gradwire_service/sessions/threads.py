"""Large work leaves the event loop; small work is quicker than the trip to a thread."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
T = TypeVar("T")

LARGE = 4 << 20


async def offload(nbytes: int, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """`nbytes` is how much memory the work goes through."""
    return work(*arguments) if nbytes < LARGE else await asyncio.to_thread(work, *arguments)
