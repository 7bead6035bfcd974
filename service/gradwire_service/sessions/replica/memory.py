"""The memory that requests under way hold, within `max_in_flight_bytes`."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Protocol

from gradwire.protocol.errors import Overloaded
from gradwire_service.sessions.config.limits import Limits

SMALL_BYTES = 64 << 10


class Holder(Protocol):
    """Whatever reserved some memory. While it is idle, other requests may take that memory."""

    @property
    def is_idle(self) -> bool: ...

    def give_way(self) -> None:
        """Release all of it now. Nothing is lost that the caller cannot send again."""


class InFlight:
    """Counts reservations. Small ones are never refused, so large requests cannot starve them."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._held: weakref.WeakKeyDictionary[Reservation, None] = weakref.WeakKeyDictionary()
        self._waiting: Counter[Hashable] = Counter()
        self._at_most = 0
        """The last total, and all that was counted since. Totalling visits every request."""

    @property
    def nbytes(self) -> int:
        return sum({held.memory: held.nbytes for held in self._held if held.nbytes}.values())

    def reserve(self, nbytes: int, shared: object = None) -> "Reservation":
        """Requests that hold one `shared` object count it once between them."""
        if nbytes <= SMALL_BYTES:
            return Reservation(nbytes)
        self.limits.check("max_in_flight_bytes", nbytes, "The memory that this request needs")
        reservation = self.count(nbytes, shared)
        if self._at_most > self.limits.max_in_flight_bytes:
            self._at_most = self.nbytes
        excess = self._at_most - self.limits.max_in_flight_bytes
        if excess > 0 and not self._take_from_idle(excess):
            reservation.release()
            raise Overloaded(
                "The requests under way fill max_in_flight_bytes. Send this one again shortly.",
                limit="max_in_flight_bytes",
            )
        return reservation

    def count(self, nbytes: int, shared: object = None) -> "Reservation":
        """Count memory that can no longer be refused, so that later requests see it."""
        self._held[reservation := Reservation(0, shared)] = None
        self.resize(reservation, nbytes)
        return reservation

    def resize(self, reservation: "Reservation", nbytes: int) -> None:
        """The only way in which a reservation may grow. It refuses nothing."""
        self._at_most += nbytes
        reservation.nbytes = nbytes

    def reserve_upload(self, nbytes: int) -> "Reservation":
        """A step in parts holds its memory between requests, so even a small one is counted."""
        return self.reserve(nbytes) if nbytes > SMALL_BYTES else self.count(nbytes)

    @contextmanager
    def waiting_place(self, session: Hashable, places: int) -> Iterator[bool]:
        """Take one of a session's `places` for waiting gradients. Yields False if none is free."""
        taken = self._waiting[session] < places
        self._waiting[session] += taken
        try:
            yield taken
        finally:
            self._waiting -= Counter({session: int(taken)})

    def _take_from_idle(self, nbytes: int) -> bool:
        """Release idle holders' memory, oldest first, but only if that frees enough."""
        idle = [held for held in self._held if held.nbytes and held.holder and held.holder.is_idle]
        if sum(held.nbytes for held in idle) < nbytes:
            return False
        for held, size in [(held, held.nbytes) for held in idle]:
            if nbytes > 0 and held.holder:
                held.holder.give_way()
            nbytes -= size
        return True


class Reservation:
    """Counts until it is released."""

    def __init__(self, nbytes: int, shared: object = None) -> None:
        self.nbytes = nbytes
        self.memory = id(self if shared is None else shared)
        self.holder: Holder | None = None

    def release(self) -> None:
        self.nbytes, self.holder = 0, None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


class Budget:
    """Reserves for work that may start again, which then uses what it had reserved before."""

    def __init__(self, reserve: Callable[[int], object]) -> None:
        self._reserve, self._reserved, self._used = reserve, 0, 0

    def start_again(self) -> None:
        self._used = 0

    def take(self, nbytes: int) -> None:
        self._used += nbytes
        if self._used > self._reserved:
            self._reserve(self._used - self._reserved)
            self._reserved = self._used
