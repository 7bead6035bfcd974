"""Staged chunks and claims expire, so that a dead process leaves none. A live one renews them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakMethod

from gradwire.protocol.errors import GradwireError
from gradwire_service.store import stored

_RENEWALS_PER_LIFETIME = 4


def keep_renewing(renew: Callable[[], Awaitable[object]]) -> asyncio.Task[None]:
    """Call this method regularly, until the task is cancelled or the method's object is gone."""
    return asyncio.create_task(_repeat(WeakMethod(renew)))


async def _repeat(method: WeakMethod[Callable[[], Awaitable[object]]]) -> None:
    while True:
        await asyncio.sleep(stored.STAGED_SECONDS / _RENEWALS_PER_LIFETIME)
        if (renew := method()) is None:
            return
        with suppress(GradwireError):  # The next try may still be in time.
            await renew()
        del renew
