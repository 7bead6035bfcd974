"""Which server holds a key. redis-py does the asking, of the sentinels or of the Cluster."""

from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import RedisClusterException, RedisError

from .url import Address, RedisUrl

REDIS_PY_ERRORS = (RedisError, RedisClusterException, OSError)


class Topology:
    """One server, which stays where it is."""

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
        """Learn where things are now. Raises one of `REDIS_PY_ERRORS`."""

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
        self._cluster = RedisCluster(
            startup_nodes=[ClusterNode(*address) for address in url.addresses],
            dynamic_startup_nodes=False,  # The URL's names outlive the addresses behind them.
            retry=Retry(NoBackoff(), 0),
            ssl=url.tls,
            **url.settings(),
        )

    def address_of(self, key: str) -> Address:
        return self._by_slot[key_slot(key.encode())]

    def address_of_slot(self, slot: int) -> Address:
        return self._by_slot[slot]

    def primaries(self) -> set[Address]:
        return set(self._by_slot.values())

    async def refresh(self) -> None:
        nodes = self._cluster.nodes_manager
        await nodes.initialize()
        self._by_slot = {
            slot: (owners[0].host, int(owners[0].port))
            for slot, owners in nodes.slots_cache.items()
        }

    async def close(self) -> None:
        await self._cluster.nodes_manager.aclose()
        await self._cluster.nodes_manager.aclose("startup_nodes")


def topology_of(url: RedisUrl) -> Topology:
    return {"sentinel": SentinelTopology, "cluster": ClusterTopology, "": Topology}[url.kind](url)
