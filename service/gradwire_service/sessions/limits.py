"""How much the service takes on."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from gradwire.protocol.errors import Overloaded, TooLarge
from gradwire.protocol.layout import Selection

SMALL_BYTES = 64 << 10


@dataclass(frozen=True)
class Limits:
    max_in_flight_bytes: int
    max_cache_bytes: int
    max_body_bytes: int = 4 << 30
    max_json_bytes: int = 64 << 20
    max_parameters: int = 500_000_000
    max_tensors: int = 100_000
    max_name_length: int = 512
    max_sessions: int = 100_000
    max_workers: int = 1024
    max_stall_seconds: float = 30

    def check(self, limit: str, amount: int, what: str, fix: str = "") -> None:
        """Refuse `amount` of `what` if it is past the limit of this name."""
        if amount > (bound := getattr(self, limit)):
            raise TooLarge(
                f"{what} comes to {amount:,}, and {limit} is {bound:,}. "
                f"{fix + ', or raise' if fix else 'Raise'} GRADWIRE_{limit.upper()}.",
                limit=limit,
            )


class Holder(Protocol):
    """Has memory reserved, and may be waiting for a caller that is gone."""

    @property
    def is_idle(self) -> bool: ...

    def give_way(self) -> None:
        """Release all of it now. Nothing is lost that the caller cannot send again."""


class InFlight:
    """The memory held by requests under way. Small ones always get in, so none can be starved."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._held: weakref.WeakKeyDictionary[Reservation, None] = weakref.WeakKeyDictionary()
        self._waiting: Counter[Hashable] = Counter()

    @property
    def nbytes(self) -> int:
        return sum({held.memory: held.nbytes for held in self._held if held.nbytes}.values())

    def reserve(self, nbytes: int, shared: object = None) -> "Reservation":
        """Requests that hold one `shared` object count it once between them."""
        if nbytes <= SMALL_BYTES:
            return Reservation(nbytes)
        self.limits.check("max_in_flight_bytes", nbytes, "The memory that this request needs")
        reservation = self.count(nbytes, shared)
        excess = self.nbytes - self.limits.max_in_flight_bytes
        if excess > 0 and not self._take_from_idle(excess):
            reservation.release()
            raise Overloaded(
                "The requests under way fill max_in_flight_bytes. Send this one again shortly.",
                limit="max_in_flight_bytes",
            )
        return reservation

    def count(self, nbytes: int, shared: object = None) -> "Reservation":
        """For memory that it is too late to refuse. It keeps later requests out."""
        self._held[reservation := Reservation(nbytes, shared)] = None
        return reservation

    def reserve_step(self, selection: Selection, lossy: bool) -> "Reservation":
        """A gradient and its reply; with a lossy wire, their coded forms and the carry too."""
        nbytes = (4 if lossy else 2) * selection.size * selection.layout.dtype.itemsize
        # However small, a step in parts outlasts its requests.
        return self.reserve(nbytes) if nbytes > SMALL_BYTES else self.count(nbytes)

    @contextmanager
    def waiting_place(self, session: Hashable, places: int) -> Iterator[bool]:
        """Whether one of the gradients that a session's own memory allows for is free."""
        taken = self._waiting[session] < places
        self._waiting[session] += taken
        try:
            yield taken
        finally:
            self._waiting -= Counter({session: int(taken)})

    def _take_from_idle(self, nbytes: int) -> bool:
        """Oldest first, and only if that frees enough."""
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
