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


class Renewal:
    """Calls a method regularly, until it is cancelled or the method's object is gone.

    Nearly all are cancelled before the first call, so until then this is a timer and not a task.
    """

    def __init__(self, renew: Action, lifetime: float) -> None:
        seconds = lifetime / _RENEWALS_PER_LIFETIME
        self._pending: asyncio.TimerHandle | asyncio.Task[None]
        self._pending = asyncio.get_running_loop().call_later(
            seconds, self._begin, WeakMethod(renew), seconds
        )

    def cancel(self) -> None:
        self._pending.cancel()

    def _begin(self, method: WeakMethod[Action], seconds: float) -> None:
        self._pending = asyncio.create_task(_repeat(method, seconds))


async def remove_soon(remove: Action, lifetime: float) -> None:
    """Try now. If the store fails, try on in the background until the thing has expired."""
    try:
        await remove()
    except GradwireError:
        _retries.add(task := asyncio.create_task(_retry(remove, time.monotonic() + lifetime)))
        task.add_done_callback(_retries.discard)


async def _repeat(method: WeakMethod[Action], seconds: float) -> None:
    while renew := method():
        with suppress(GradwireError):  # The next try may still be in time.
            await renew()
        del renew
        await asyncio.sleep(seconds)


async def _retry(remove: Action, until: float) -> None:
    while time.monotonic() + _RETRY_SECONDS < until:
        await asyncio.sleep(_RETRY_SECONDS)
        with suppress(GradwireError):
            await remove()
            return
