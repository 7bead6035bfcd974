"""Which replica serves a name. Clients that see the same replicas dead get the same answer."""

import hashlib
from collections.abc import Sequence


def stable_hash(name: str) -> int:
    """Unlike `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8])


def place(key: int, offset: int, alive: Sequence[bool]) -> int:
    """The replica for a name's hash and an offset. At least one must be alive.

    The offsets whose own replicas are dead take the live ones in turn.
    """
    count = len(alive)
    if alive[home := (key + offset) % count]:
        return home
    live = [number for number in range(count) if alive[number]]
    laps, rest = divmod(offset, count)
    displaced = laps * (count - len(live)) + sum(not alive[(key + k) % count] for k in range(rest))
    # The quotient is independent of `home`, so a dead replica's names spread out too.
    return live[(key // count + displaced) % len(live)]
