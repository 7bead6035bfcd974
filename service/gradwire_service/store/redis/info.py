"""What a server says of itself in INFO. Hosted servers often refuse CONFIG."""

from gradwire.protocol.errors import GradwireError

from .url import RedisUrl


def check_fitness(url: RedisUrl, info: bytes) -> None:
    if fault := _fault(url, _fields(info)):
        raise GradwireError(f"Redis at {url.shown} {fault}.")


def free_bytes(info: bytes) -> int | None:
    fields = _fields(info)
    limit = int(fields.get("maxmemory", 0))
    used = int(fields["used_memory"]) - int(fields.get("mem_not_counted_for_evict", 0))
    return max(0, limit - used) if limit else None


def _fault(url: RedisUrl, fields: dict[str, str]) -> str | None:
    version, policy = fields["redis_version"], fields.get("maxmemory_policy", "noeviction")
    mode = fields.get("redis_mode") or fields.get("server_mode")
    if int(version.partition(".")[0]) < 7:
        return f"is version {version}; Gradwire needs 7.0 or later"
    if mode in ("sentinel", "cluster") and mode != url.kind:
        return f"runs in {mode} mode; start the URL with redis+{mode}://"
    if fields.get("role") == "slave":
        return "is a read-only replica; name its primary"
    if policy != "noeviction":
        return (
            f"may evict sessions, since its maxmemory-policy is {policy};"
            " set maxmemory-policy to noeviction"
        )
    return None


def _fields(info: bytes) -> dict[str, str]:
    return dict(line.partition(":")[::2] for line in info.decode().splitlines())
