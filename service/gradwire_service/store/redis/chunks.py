"""Chunks, as plain keys: as arguments of a script they would be several times slower."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from .. import stored
from ..journal import Chunk, ChunkMissing, SessionKey
from . import keys, scripts
from .client import Client

_IN_FLIGHT = 4
"""Chunks of one call that are on their way at once: enough to keep Redis busy, and no more."""


async def stage(client: Client, key: SessionKey, chunks: Sequence[tuple[str, memoryview]]) -> bool:
    taken = []

    async def put(name: str, data: memoryview) -> None:
        chunk = keys.chunk(key, name)
        if not await client.call(chunk, ("SET", chunk, data, "NX", "PX", _lifetime()), bulk=True):
            taken.append(name)

    await _move(put, chunks)
    return not taken


async def fetch(client: Client, key: SessionKey, chunks: Sequence[Chunk], into: memoryview) -> None:
    async def get(name: str, place: memoryview) -> None:
        chunk = keys.chunk(key, name)
        reply = await client.call(chunk, ("GET", chunk), bulk=True, into=place)
        if isinstance(reply, bytes) and len(reply) == len(place):
            place[:] = reply
        elif reply != len(place):
            raise ChunkMissing(name)

    await _move(get, list(stored.places(chunks, into)))


async def renew(client: Client, key: SessionKey, names: Sequence[str]) -> list[str]:
    if not (chunks := [keys.chunk(key, name) for name in names]):
        return []
    gone = await client.call(chunks[0], (*scripts.RENEW, len(chunks), *chunks, _lifetime()))
    return [keys.chunk_name(chunk.decode()) for chunk in gone]


async def discard(client: Client, key: SessionKey, names: Sequence[str]) -> None:
    if chunks := [keys.chunk(key, name) for name in names]:
        await client.call(chunks[0], (*scripts.DISCARD, len(chunks), *chunks))


def _lifetime() -> int:
    return int(stored.STAGED_SECONDS * 1000)


async def _move(
    move: Callable[[str, memoryview], Awaitable[None]], chunks: Sequence[tuple[str, memoryview]]
) -> None:
    """However this ends, nothing is left running that could touch the caller's memory."""
    remaining = iter(chunks)

    async def work() -> None:
        for name, memory in remaining:
            await move(name, memory)

    if len(chunks) <= 1:
        return await work()
    try:
        async with asyncio.TaskGroup() as group:
            for _ in chunks[:_IN_FLIGHT]:
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return None
