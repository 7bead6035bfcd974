"""A cache that is bounded by the size of what it holds."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """The values that were stored last, up to a count and a total size. Threads may share it.

    A value that is used all the time is evicted in its turn too, so that `get` needs no lock.
    """

    def __init__(self, most: int, most_bytes: int) -> None:
        self._most, self._most_bytes = most, most_bytes
        self._held: dict[Hashable, tuple[T, int]] = {}
        self._storing = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        found = self._held.get(key)
        return found[0] if found else None

    def put(self, key: Hashable, value: T, nbytes: int) -> None:
        # Never wait: a fork or a signal handler may have stopped the thread that has the lock.
        if nbytes > self._most_bytes or self._storing.locked():
            return
        with self._storing:
            self._held[key] = value, nbytes
            total = sum(size for _, size in self._held.values())
            while total > self._most_bytes or len(self._held) > self._most:
                total -= self._held.pop(next(iter(self._held)))[1]
