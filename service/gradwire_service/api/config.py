"""How a service is set up."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import psutil

from gradwire.protocol.errors import Invalid
from gradwire_service.sessions.limits import Limits

_CGROUP_LIMITS = {"/sys/fs/cgroup": "memory.max", "/sys/fs/cgroup/memory": "memory.limit_in_bytes"}
_MEMORY_AT_REST = 300 << 20  # The interpreter, its libraries and spare buffers.
_TOKEN = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]{0,63})\s*:\s*([!-~]+)")


@dataclass(frozen=True, repr=False)
class Config:
    redis: str | None
    data: Path
    limits: Limits
    owners: dict[str, str]
    """The name that goes with each token's secret. With none, callers are anonymous."""
    allowed_hosts: list[str]
    allow_anonymous: bool
    cors_origins: list[str]
    log_level: str

    def __post_init__(self) -> None:
        if "*" in self.cors_origins and not self.owners:
            raise Invalid(
                "--cors-origins '*' would let in every web page. Set GRADWIRE_TOKENS too."
            )


def read_tokens(text: str) -> dict[str, str]:
    owners: dict[str, str] = {}
    for place, entry in enumerate(filter(None, map(str.strip, text.split(","))), 1):
        if not (token := _TOKEN.fullmatch(entry)):
            raise Invalid(
                f"Entry {place} of GRADWIRE_TOKENS is not name:secret. A name has letters, digits, "
                "'.', '_' and '-'; a secret has ASCII without spaces or commas."
            )
        if owners.setdefault(token[2], token[1]) != token[1]:
            raise Invalid(f"Entry {place} of GRADWIRE_TOKENS has the secret of another name.")
    if text.strip() and not owners:
        raise Invalid("GRADWIRE_TOKENS is set but holds no name:secret.")
    return owners


def memory_limits(nbytes: float) -> dict[str, int]:
    """The limits for a process that may use so much memory."""
    usable = max(nbytes - _MEMORY_AT_REST, nbytes / 4)
    return {"max_in_flight_bytes": int(0.3 * usable), "max_cache_bytes": int(0.4 * usable)}


def memory_bytes() -> int:
    """The machine's memory, or the share of it that this process's control groups allow."""
    bounds, groups = [psutil.virtual_memory().total], [Path()]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            groups += [group, *group.parents]
    for group, (root, name) in product(groups, _CGROUP_LIMITS.items()):
        with suppress(OSError, ValueError):  # No such group, or its limit is "max".
            bounds.append(int(Path(root, group, name).read_text()))
    return min(bounds)
