"""Which server holds a key: the only one, the sentinels' primary, or a node of the Cluster."""

import random
from typing import Any

from redis.asyncio.sentinel import MasterNotFoundError, Sentinel
from redis.exceptions import RedisError, ResponseError

from . import keys
from .url import Address, RedisUrl

REDIS_PY_ERRORS = (RedisError, OSError)


class Topology:
    """One server at a fixed address. Subclasses answer from what their last `refresh` found."""

    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self._primary = url.addresses[0]

    def address_of(self, key: str) -> Address:
        return self._primary

    def address_of_slot(self, slot: int) -> Address:
        return self._primary

    def primaries(self) -> set[Address]:
        return {self._primary}

    async def refresh(self) -> None:
        """Look the primaries up again. On one of `REDIS_PY_ERRORS`, the old answers stay."""

    async def close(self) -> None:
        pass


class SentinelTopology(Topology):
    def __init__(self, url: RedisUrl) -> None:
        super().__init__(url)
        settings = {**url.settings("sentinel_"), "ssl": url.tls}
        self._sentinels = Sentinel(url.addresses, sentinel_kwargs=settings)

    async def refresh(self) -> None:
        try:
            self._primary = await self._sentinels.discover_master(self._url.service)
        except MasterNotFoundError as error:
            # redis-py's message holds the repr of each client, then " - " and what went wrong.
            _, failed, cause = str(error).rpartition("> - ")
            if "AuthenticationError" in cause:
                cause = "they refused the login; check sentinel_password in the URL"
            unknown = f"no sentinel knows a live primary named {self._url.service!r}"
            raise MasterNotFoundError(f"{unknown} ({cause})" if failed else unknown) from None

    async def close(self) -> None:
        await self._sentinels.aclose()


class ClusterTopology(Topology):
    def __init__(self, url: RedisUrl) -> None:
        super().__init__(url)
        self._by_slot: dict[int, Address] = {}
        self._servers: list[Address] = []
        """The primaries and replicas that the last refresh found."""

    def address_of(self, key: str) -> Address:
        return self._by_slot[keys.slot(key)]

    def address_of_slot(self, slot: int) -> Address:
        return self._by_slot[slot]

    def primaries(self) -> set[Address]:
        return set(self._by_slot.values())

    async def refresh(self) -> None:
        """Ask one server after another until every slot has a primary.

        The URL's come first, since their names outlive the addresses that the Cluster reports.
        They are shuffled, so that one that hangs does not delay every refresh.
        """
        named = random.sample(self._url.addresses, len(self._url.addresses))
        by_slot: dict[int, Address] = {}
        servers: list[Address] = []
        for address in dict.fromkeys(named + self._servers):
            try:
                ranges = await self._slot_ranges(address)
            except REDIS_PY_ERRORS as error:
                failure = error
                continue
            for first, last, *nodes in ranges:
                # The primary is first. An empty host means the host of the server that answered.
                found = [(host.decode() if host else address[0], port) for host, port, *_ in nodes]
                by_slot.update(dict.fromkeys(range(first, last + 1), found[0]))
                servers += found
            if len(by_slot) == keys.SLOTS:
                self._by_slot, self._servers = by_slot, servers
                return
            failure = RedisError(f"only {len(by_slot)} of {keys.SLOTS} slots have a primary")
        raise failure

    async def _slot_ranges(self, address: Address) -> Any:
        connection = self._url.connection_to(address)
        try:
            await connection.send_command("CLUSTER", "SLOTS")
            return await connection.read_response()
        except ResponseError:
            raise RedisError("Cluster mode is not enabled on this node") from None
        finally:
            await connection.disconnect(nowait=True)


def topology_of(url: RedisUrl) -> Topology:
    return {"sentinel": SentinelTopology, "cluster": ClusterTopology, "": Topology}[url.kind](url)
