"""Takes a command to the server that holds its key, through restarts, failovers and migrations."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hiredis import ReplyError
from redis.exceptions import AuthenticationError

from gradwire.protocol.errors import GradwireError, StoreFull, Unavailable

from ..journal import ChunkMissing
from ..stored import newer_format
from . import keys
from .node import Node
from .redis_socket import Command
from .scripts import with_source
from .topology import REDIS_PY_ERRORS, topology_of
from .url import Address, RedisUrl

_ATTEMPTS = 10
_FIRST_PAUSE_SECONDS = 0.001
_SENTINEL_POLL_SECONDS = 0.5


class RedisClient:
    """Follows redirections, loads missing scripts, and reconnects once for each command.

    A command can therefore run twice, so each must be idempotent.
    """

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
        """`bulk` is for a command that moves a chunk. For `into`, see `RedisSocket.transfer`."""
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

    async def run(
        self, script: Command, names: Sequence[str], *arguments: str | int | bytes
    ) -> Any:
        """Run one of `scripts` on the keys `names`, which must share a slot."""
        return await self.call(names[0], (*script, len(names), *names, *arguments))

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

    def resize_pool(self, address: Address, cap: int) -> None:
        if node := self._nodes.get(address):
            node.resize_pool(cap)

    def refresh(self) -> asyncio.Task[None]:
        """Look the servers up again. Concurrent callers share one task, which never fails."""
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
        """Poll: after a failover, the old primary accepts writes for a while, and loses them."""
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
    """The address in 'MOVED slot host:port' or 'ASK ...'. An empty host means the sender's."""
    host, _, port = redirection.split()[2].rpartition(":")
    return host or sender[0], int(port)


def explain(url: RedisUrl, error: BaseException) -> GradwireError | ChunkMissing:
    """Turn an error of Redis's, redis-py's or the network's into the one that callers get."""
    reply = str(error) if isinstance(error, ReplyError) else ""
    code, _, rest = reply.partition(" ")
    if code == "NOCHUNK":
        return ChunkMissing(keys.chunk_name(rest))
    if code == "FORMAT":
        return newer_format(int(rest))
    if code == "OOM":
        return StoreFull("Redis is full. Delete sessions, or raise its maxmemory.")
    if code == "MISCONF" and "No space left" in rest:
        return StoreFull("Redis's disk is full. Free some space on it.")
    if code in ("NOAUTH", "WRONGPASS") or isinstance(error, AuthenticationError):
        return Unavailable(
            f"Redis at {url.shown} refused the login. Check the user name and password in the URL."
        )
    if reply:
        # An unknown command's arguments come back in the reply, and those of AUTH are secret.
        said = reply.partition(", with args")[0].rstrip(". ")
        return Unavailable(f"Redis at {url.shown} answered: {said}.")
    reason = str(error).rstrip(". ") or f"no answer in {url.timeout:g} s"
    return Unavailable(f"Cannot reach Redis at {url.shown}: {reason}.")
