"""Staged chunks and claims expire, so that a dead process leaves none.

A live process renews them, and removes them as soon as it can.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakMethod

from gradwire.protocol.errors import GradwireError

Action = Callable[[], Awaitable[object]]

_RENEWALS_PER_LIFETIME = 4
_RETRY_SECONDS = 0.25
_retries: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.


def keep_renewing(renew: Action, lifetime: float) -> asyncio.Task[None]:
    """Call this method regularly, until the task is cancelled or the method's object is gone."""
    return asyncio.create_task(_repeat(WeakMethod(renew), lifetime / _RENEWALS_PER_LIFETIME))


async def remove_soon(remove: Action, lifetime: float) -> None:
    """Try now. If the store fails, try on in the background until the thing has expired."""
    try:
        await remove()
    except GradwireError:
        _retries.add(task := asyncio.create_task(_retry(remove, time.monotonic() + lifetime)))
        task.add_done_callback(_retries.discard)


async def _repeat(method: WeakMethod[Action], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        if (renew := method()) is None:
            return
        with suppress(GradwireError):  # The next try may still be in time.
            await renew()
        del renew


async def _retry(remove: Action, until: float) -> None:
    while time.monotonic() + _RETRY_SECONDS < until:
        await asyncio.sleep(_RETRY_SECONDS)
        with suppress(GradwireError):
            await remove()
            return
