"""Takes a command to the server that holds its key, through restarts, failovers and migrations."""

import asyncio
from contextlib import suppress
from typing import Any

from hiredis import ReplyError

from gradwire.protocol.errors import Unavailable

from .failures import explain
from .link import Command
from .node import Node
from .scripts import with_source
from .topology import REDIS_PY_ERRORS, topology_of
from .url import Address, RedisUrl

_ATTEMPTS = 10
_FIRST_PAUSE_SECONDS = 0.001
_SENTINEL_POLL_SECONDS = 0.5


class Client:
    """Any command may be sent twice, so each must be idempotent."""

    def __init__(self, url: RedisUrl) -> None:
        self.url = url
        self.topology = topology_of(url)
        self._nodes: dict[Address, Node] = {}
        self._refreshing: asyncio.Task[None] | None = None
        self._following: asyncio.Task[None] | None = None
        self._closed = False

    async def open(self) -> None:
        await self.topology.refresh()
        if self.url.kind == "sentinel":
            self._following = asyncio.create_task(self._follow_sentinels())

    async def call(
        self, key: str, command: Command, *, bulk: bool = False, into: memoryview | None = None
    ) -> Any:
        """`bulk` is for a command that moves a chunk, and `into` is as in `Link.transfer`."""
        redirect: Address | None = None
        asking = reconnected = False
        for attempt in range(1, _ATTEMPTS + 1):
            address = redirect or self.topology.address_of(key)
            try:
                return await self.call_at(address, command, asking, bulk, into)
            except (ReplyError, OSError) as error:
                failure = error
            code = str(failure).partition(" ")[0] if isinstance(failure, ReplyError) else None
            if code == "NOSCRIPT":
                command = with_source(command)
            elif code in ("ASK", "MOVED"):
                redirect, asking = _destination(str(failure), address), code == "ASK"
                if not asking:
                    self.refresh()
            elif code == "TRYAGAIN":
                redirect, asking = None, False
                await asyncio.sleep(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
            elif code in (None, "READONLY") and not reconnected:
                redirect, asking, reconnected = None, False, True
                refreshed = self.refresh()
                if isinstance(failure, TimeoutError):
                    break
                await asyncio.wait([refreshed])
            else:
                break
        raise explain(self.url, failure) from None

    async def call_at(
        self,
        address: Address,
        command: Command,
        asking: bool = False,
        bulk: bool = False,
        into: memoryview | None = None,
    ) -> Any:
        """One attempt, at one server. Raises `ReplyError` or `OSError`."""
        node = self._nodes.get(address) or self._add_node(address)
        try:
            if bulk:
                return await node.transfer(command, asking, into)
            return await node.call(command, asking)
        except (OSError, ReplyError) as error:
            # A demoted primary's name may by now point at its successor, so connect afresh.
            broken = isinstance(error, OSError) or str(error).startswith("READONLY")
            if broken and self._nodes.get(address) is node:
                self._drop(address, error if isinstance(error, OSError) else None)
            raise

    def fit_to(self, address: Address, cap: int) -> None:
        """Tell the connections to a server what its `maxmemory` is."""
        if node := self._nodes.get(address):
            node.fit_to(cap)

    def refresh(self) -> asyncio.Task[None]:
        """Look the servers up again, once for all who ask meanwhile. This never fails."""
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._refresh())
        return self._refreshing

    async def close(self) -> None:
        self._closed = True
        for task in filter(None, (self._following, self._refreshing)):
            task.cancel()
            await asyncio.wait([task])
        for address in list(self._nodes):
            self._drop(address)
        await self.topology.close()

    async def _follow_sentinels(self) -> None:
        """A deposed primary goes on accepting writes, all doomed, until a sentinel tells it."""
        while True:
            await asyncio.sleep(_SENTINEL_POLL_SECONDS)
            await self.refresh()

    async def _refresh(self) -> None:
        if self._closed:
            return
        before = self.topology.primaries()
        with suppress(*REDIS_PY_ERRORS):
            await self.topology.refresh()
        for address in (before - self.topology.primaries()) & self._nodes.keys():
            self._drop(address)

    def _add_node(self, address: Address) -> Node:
        if self._closed:
            raise Unavailable("The store is closed.")
        return self._nodes.setdefault(address, Node(self.url, address))

    def _drop(self, address: Address, failure: OSError | None = None) -> None:
        self._nodes.pop(address).close(failure or ConnectionError("the connection was closed"))


def _destination(redirection: str, sender: Address) -> Address:
    """Of 'MOVED slot host:port' or 'ASK ...', where an empty host means the sender's."""
    host, _, port = redirection.split()[2].rpartition(":")
    return host or sender[0], int(port)
