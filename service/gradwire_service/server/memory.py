"""The default memory limits, from what the machine and the container allow."""

from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil

_CGROUP_LIMITS = {"/sys/fs/cgroup": "memory.max", "/sys/fs/cgroup/memory": "memory.limit_in_bytes"}
_MEMORY_AT_REST = 300 << 20  # The interpreter, its libraries and spare buffers.


def memory_limits(nbytes: float) -> dict[str, int]:
    """The limits for a process that may use `nbytes` of memory."""
    usable = max(nbytes - _MEMORY_AT_REST, nbytes / 4)
    return {"max_in_flight_bytes": int(0.3 * usable), "max_cache_bytes": int(0.4 * usable)}


def memory_bytes(share: float = 1) -> int:
    """This share of the machine's memory, or what this process's control groups allow if less."""
    bounds, groups = [int(share * psutil.virtual_memory().total)], [Path()]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            groups += [group, *group.parents]
    for group, (root, name) in product(groups, _CGROUP_LIMITS.items()):
        with suppress(OSError, ValueError):  # No such group, or its limit is "max".
            bounds.append(int(Path(root, group, name).read_text()))
    return min(bounds)
