"""Replicas in the test's own process, for races that need a session's lock held."""

from contextlib import asynccontextmanager

from gradwire_service.sessions import (
    Limits,
    Replica,
    SessionKey,
    lifecycle,
    read_setup,
    unique_name,
)

_LIMITS = Limits(1 << 30, 1 << 30)
_CREATION = {"shapes": {"w": [8]}, "optimizer": {"name": "sgd", "lr": 1}}


@asynccontextmanager
async def at_two_replicas(redis, **settings):
    """One new session, as each of them holds it."""
    replicas = [Replica.at(redis.url, None, _LIMITS) for _ in range(2)]
    key, setup = SessionKey("", unique_name()), read_setup(_CREATION | settings, _LIMITS)
    for each in replicas:
        await each.open()
    try:
        await lifecycle.create(replicas[0].session(key), setup, None, None)
        yield [each.session(key) for each in replicas]
    finally:
        await replicas[0].remove(key)
        for each in replicas:
            await each.close()
