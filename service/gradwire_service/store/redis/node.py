"""The connections to one Redis server: one that small commands share, and a pool for chunks."""

import asyncio
from contextlib import suppress
from typing import Any

from hiredis import ReplyError

from .link import Command, Link
from .url import Address, RedisUrl
from .watchdog import Traffic

BULK_LINKS = 16
_CAP_BYTES_PER_LINK = 64 << 20
"""Each link takes up to 2 MiB of Redis's memory for buffers, even past `maxmemory`."""


class Node:
    """Once a connection fails, all are suspect: the node is closed and a new one takes over."""

    def __init__(self, url: RedisUrl, address: Address) -> None:
        self._url, self._address = url, address
        self._shared: Link | None = None
        self._connecting = asyncio.Lock()
        self._bulk_links, self._turns = BULK_LINKS, asyncio.Semaphore(BULK_LINKS)
        self._idle: list[Link] = []
        self._links: set[Link] = set()
        self._failure: OSError | None = None
        self._traffic = Traffic(self._probe)
        self._probing: asyncio.Task[None] | None = None

    def fit_to(self, cap: int) -> None:
        count = max(2, min(cap // _CAP_BYTES_PER_LINK, BULK_LINKS)) if cap else BULK_LINKS
        if count != self._bulk_links:
            self._bulk_links, self._turns = count, asyncio.Semaphore(count)

    async def call(self, command: Command, asking: bool) -> Any:
        """Commands of all sessions are pipelined, so that one fsync serves many."""
        if self._shared is None or self._shared.closed:
            async with self._connecting:
                if self._shared is None or self._shared.closed:
                    self._shared = await self._connect()
        return await self._shared.send(command, asking)

    async def transfer(self, command: Command, asking: bool, into: memoryview | None) -> Any:
        """A command that moves a chunk has a connection to itself, so nothing queues behind it."""
        async with self._turns:
            link = self._take_idle() or await self._connect()
            self._traffic.transfers += 1
            try:
                return await link.transfer(command, asking, into)
            except asyncio.CancelledError:
                link.close()  # The caller may now reuse memory that the link still holds.
                raise
            finally:
                self._traffic.transfers -= 1
                self._idle.append(link)

    def close(self, failure: OSError) -> None:
        """Fail all that are in flight or waiting, so that they do not time out one by one."""
        self._failure = failure
        for link in self._links:
            link.close(failure)

    def _probe(self) -> None:
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._ping())

    async def _ping(self) -> None:
        with suppress(OSError, ReplyError):  # Those who wait find out for themselves.
            await self.call(("PING",), asking=False)

    def _take_idle(self) -> Link | None:
        while self._idle:
            if not (link := self._idle.pop()).closed:
                return link
        return None

    async def _connect(self) -> Link:
        if self._failure:
            raise self._failure
        link = await Link.connect(self._url, self._address, self._traffic)
        if self._failure:
            link.close()
            raise self._failure
        self._links = {link, *(other for other in self._links if not other.closed)}
        return link
