"""How much the service takes on."""

import weakref
from dataclasses import dataclass

from gradwire.protocol.errors import Overloaded, TooLarge
from gradwire.protocol.layout import Selection

_ALWAYS_ADMITTED = 64 << 10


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


class InFlight:
    """The memory held by requests under way. Small ones always get in, so none can be starved."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._held: weakref.WeakSet[Reservation] = weakref.WeakSet()

    @property
    def nbytes(self) -> int:
        return sum(reservation.nbytes for reservation in self._held)

    def reserve(self, nbytes: int) -> "Reservation":
        reservation = Reservation(nbytes)
        if nbytes > _ALWAYS_ADMITTED:
            self.limits.check("max_in_flight_bytes", nbytes, "The memory that this request needs")
            if self.nbytes + nbytes > self.limits.max_in_flight_bytes:
                raise Overloaded(
                    "The requests under way fill max_in_flight_bytes. Send this one again shortly.",
                    limit="max_in_flight_bytes",
                )
            self._held.add(reservation)
        return reservation

    def reserve_step(self, selection: Selection, lossy: bool) -> "Reservation":
        """A gradient and its reply; with a lossy wire, their coded forms and the carry too."""
        return self.reserve((4 if lossy else 2) * selection.size * selection.layout.dtype.itemsize)


class Reservation:
    """Counts until it is released."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def release(self) -> None:
        self.nbytes = 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()
