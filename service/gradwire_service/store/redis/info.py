"""A server's settings and memory. Hosted ones leave fields out of INFO, and may refuse CONFIG."""

from contextlib import suppress

from hiredis import ReplyError

from gradwire.protocol.errors import GradwireError

from ..accounts import Fullness
from .client import RedisClient, explain
from .url import Address, RedisUrl

_SETTINGS = ("maxmemory", "maxmemory_policy")


class ServerInfo:
    """A setting comes from INFO, or else from CONFIG GET, or else from the URL."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client
        options = client.url.options
        self._fallbacks = {name: str(options[name]) for name in _SETTINGS if name in options}

    async def check_suitable(self, address: Address) -> None:
        """Refuse a server that is too old, is a replica, may evict, or is not of the URL's kind."""
        client = self._client
        fields = _fields(await client.call_at(address, ("INFO",)))
        for name in _SETTINGS:
            if name not in fields:
                with suppress(ReplyError, IndexError):
                    reply = await client.call_at(address, ("CONFIG", "GET", name.replace("_", "-")))
                    self._fallbacks[name] = reply[1].decode()
        fields = self._fallbacks | fields
        if fault := _fault(client.url, fields):
            raise GradwireError(f"Redis at {client.url.shown} {fault}.")
        client.resize_pool(address, self._cap(fields))

    async def memory(self, key: str) -> tuple[int, int] | None:
        """The cap and the free bytes of the server that holds `key`, if it has a known cap."""
        fields = _fields(await self._client.call(key, ("INFO", "memory")))
        cap = self._cap(fields)
        self._client.resize_pool(address := self._client.topology.address_of(key), cap)
        if not cap or (used := await self._used(address, fields)) is None:
            return None
        return cap, max(0, cap - used)

    async def fullness(self, address: Address) -> Fullness:
        try:
            fields = _fields(await self._client.call_at(address, ("INFO", "memory")))
        except (ReplyError, OSError) as error:
            self._client.refresh()  # Another server may have taken its place.
            raise explain(self._client.url, error) from None
        return Fullness(await self._used(address, fields), self._cap(fields) or None)

    def _cap(self, fields: dict[str, str]) -> int:
        return int(fields.get("maxmemory", 0)) or int(self._fallbacks.get("maxmemory", 0))

    async def _used(self, address: Address, fields: dict[str, str]) -> int | None:
        if "used_memory" in fields:
            return int(fields["used_memory"]) - int(fields.get("mem_not_counted_for_evict", 0))
        with suppress(ReplyError, OSError, ValueError):
            stats = await self._client.call_at(address, ("MEMORY", "STATS"))
            return int(stats[stats.index(b"total.allocated") + 1])
        return None


def _fault(url: RedisUrl, fields: dict[str, str]) -> str | None:
    version, policy = fields.get("redis_version"), fields.get("maxmemory_policy")
    mode = fields.get("redis_mode") or fields.get("server_mode")
    if version and int(version.partition(".")[0]) < 7:
        return f"is version {version}; Gradwire needs 7.0 or later"
    if mode in ("sentinel", "cluster") and mode != url.kind:
        return f"runs in {mode} mode; start the URL with redis+{mode}://"
    if fields.get("role") == "slave":
        return "is a read-only replica; name its primary"
    if policy is None:
        return (
            "does not show its maxmemory-policy, so it may evict sessions; set that to noeviction,"
            " then add ?maxmemory_policy=noeviction to the URL"
        )
    if policy != "noeviction":
        return (
            f"may evict sessions, since its maxmemory-policy is {policy};"
            " set maxmemory-policy to noeviction"
        )
    return None


def _fields(info: bytes) -> dict[str, str]:
    return dict(line.partition(":")[::2] for line in info.decode().splitlines())
