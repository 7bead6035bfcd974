"""Small journals to test with."""

import asyncio
import random
import time

from gradwire.protocol.errors import Unavailable
from gradwire_service.store import Chunk, Listing, Record, SessionKey

KEY = SessionKey("ann", "demo")
LISTING = Listing(b"summary", None)


def event(number, **fields):
    defaults = {"commit": f"c{number}", "parent": f"c{number - 1}", "header": b"event %d" % number}
    return Record(number, **defaults | fields)


def snapshot(number, **fields):
    return event(number, **{"header": b"snapshot %d" % number} | fields)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


async def start(journal, events=0, key=KEY, listing=LISTING):
    assert await journal.create(key, snapshot(0), listing)
    for number in range(1, events + 1):
        assert await journal.append(key, event(number), listing, wake=False)


async def stage(journal, key=KEY, **contents):
    pieces = [(name, memoryview(data)) for name, data in contents.items()]
    await journal.stage(key, pieces)
    return tuple(Chunk(name, len(data)) for name, data in contents.items())


async def fetch(journal, chunks, key=KEY):
    into = bytearray(sum(chunk.size for chunk in chunks))
    await journal.fetch(key, chunks, memoryview(into))
    return bytes(into)


async def until_available(call):
    deadline = time.monotonic() + 60
    while True:
        try:
            return await call()
        except Unavailable:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.05)


async def next_news(journal):
    return await asyncio.wait_for(journal.news.get(), 30)


async def free_bytes(journal):
    """What is left under the store's cap, or None if it has no known cap."""
    space = await journal.accounts.space(KEY)
    return space.free if space else None
