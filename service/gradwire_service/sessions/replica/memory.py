"""The memory that requests under way hold, within `max_in_flight_bytes` and each name's quota."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from gradwire.protocol.errors import GradwireError, Overloaded
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.quotas import Quotas, at_quota, past_quota

SMALL_BYTES = 64 << 10
_LIMIT = "max_in_flight_bytes"
_DEFAULT_SHARE = 3 / 4
"""Of the service's limit, for a name that has no quota and is one of several."""
_BESIDE_ONE_REQUEST = 1 / 16
"""A name may pass that share with one request, while its others take this much at most."""


class Party:
    """One request of a name's. `step` is the tag of the step in parts that it belongs to."""

    __slots__ = ("name", "step")

    def __init__(self, name: str, step: str | None = None) -> None:
        self.name, self.step = name, step

    @property
    def work(self) -> object:
        """Equal for the requests that count as one, which are those of a step in parts."""
        return self.step or self


_NOBODY = Party("")
_party = ContextVar("party", default=_NOBODY)


def reserve_for(name: str, step: str | None = None) -> None:
    """From now on, what the current request reserves counts against this name's quota."""
    _party.set(Party(name, step))


class Holder(Protocol):
    """Whatever reserved some memory. While it is idle, other requests may take that memory."""

    @property
    def is_idle(self) -> bool: ...

    def give_way(self) -> None:
        """Release all of it now. Nothing is lost that the caller cannot send again."""


class InFlight:
    """Counts reservations. Small ones are never refused, so large requests cannot starve them."""

    def __init__(self, limits: Limits, quotas: Callable[[], Quotas]) -> None:
        self.limits, self._quotas = limits, quotas
        self._held: weakref.WeakKeyDictionary[Reservation, None] = weakref.WeakKeyDictionary()
        self._waiting: Counter[Hashable] = Counter()
        self._at_most = 0
        """The last total, and all that was counted since. Totalling visits every request."""

    @property
    def nbytes(self) -> int:
        return _total(self._held)

    @property
    def most_for_request(self) -> int:
        """What the current request can reserve, if it is alone."""
        quota = self._quotas().of(_party.get().name).max_in_flight_bytes
        limit = self.limits.max_in_flight_bytes
        return limit if quota is None else min(quota, limit)

    def bytes_of(self, name: str) -> int:
        return _total(self._held_by(name))

    def quota_of(self, name: str) -> int | None:
        """The name's `max_in_flight_bytes`, or else its default share of the service's limit."""
        quotas = self._quotas()
        if (quota := quotas.of(name).max_in_flight_bytes) is not None:
            return quota
        is_one_of_several = len(quotas.by_name) > 1 and name in quotas.by_name
        return int(_DEFAULT_SHARE * self.limits.max_in_flight_bytes) if is_one_of_several else None

    def reserve(self, nbytes: int, shared: object = None) -> "Reservation":
        """Requests that hold one `shared` object count it once between them."""
        if nbytes <= SMALL_BYTES:
            return Reservation(nbytes)
        self.limits.check("max_in_flight_bytes", nbytes, "The memory that this request needs")
        reservation = self.count(nbytes, shared)
        quota = self.quota_of(reservation.party.name)
        try:
            if quota is not None and self._at_most > quota:
                self._keep_within_quota(reservation.party, quota)
            if self._at_most > self.limits.max_in_flight_bytes:
                self._keep_within_limit()
        except GradwireError:
            reservation.release()
            raise
        return reservation

    def count(
        self, nbytes: int, shared: object = None, party: Party | None = None
    ) -> "Reservation":
        """Count memory that can no longer be refused, so that later requests see it."""
        self._held[reservation := Reservation(0, shared, party or _party.get())] = None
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

    def _held_by(self, name: str) -> list["Reservation"]:
        return [held for held in self._held if held.nbytes and held.party.name == name]

    def _keep_within_limit(self) -> None:
        self._at_most = self.nbytes
        excess = self._at_most - self.limits.max_in_flight_bytes
        if excess > 0 and not _take_from_idle(self._held, excess):
            raise Overloaded(
                "The requests under way fill max_in_flight_bytes. Send this one again shortly.",
                limit=_LIMIT,
            )

    def _keep_within_quota(self, party: Party, quota: int) -> None:
        self._at_most, name = self.nbytes, party.name
        held = self._held_by(name)
        if (excess := _total(held) - quota) <= 0:
            return
        if self._quotas().of(name).max_in_flight_bytes is None:
            leeway = int(_BESIDE_ONE_REQUEST * self.limits.max_in_flight_bytes)
            excess = min(excess, _total(held) - _largest_work(held) - leeway)
        else:
            # A step's slices are idle between its requests, and its commit needs them all.
            same_work = [each for each in held if each.party.work == party.work]
            own = _total(each for each in same_work if each.party is party or each.is_idle)
            if own > quota:
                facts = f"The memory that this request needs comes to {own:,}"
                raise past_quota(name, _LIMIT, quota, facts, "Send less at once")
        others = [each for each in held if each.party.work != party.work]
        if excess > 0 and not _take_from_idle(others, excess):
            facts = (
                f"With this one, its name's requests would hold {_total(held):,} bytes of memory"
            )
            raise at_quota(name, _LIMIT, quota, facts)


def _total(reservations: Iterable["Reservation"]) -> int:
    return sum({held.memory: held.nbytes for held in reservations if held.nbytes}.values())


def _largest_work(reservations: list["Reservation"]) -> int:
    by_work = defaultdict(list)
    for held in reservations:
        by_work[held.party.work].append(held)
    return max(map(_total, by_work.values()))


def _take_from_idle(reservations: Iterable["Reservation"], nbytes: int) -> bool:
    """Release idle holders' memory, oldest first, but only if that frees enough."""
    idle = [held for held in reservations if held.nbytes and held.is_idle]
    if sum(held.nbytes for held in idle) < nbytes:
        return False
    for held, size in [(held, held.nbytes) for held in idle]:
        if nbytes > 0 and held.holder:
            held.holder.give_way()
        nbytes -= size
    return True


class Reservation:
    """Counts until it is released."""

    def __init__(self, nbytes: int, shared: object = None, party: Party = _NOBODY) -> None:
        self.nbytes, self.party = nbytes, party
        self.memory = id(self if shared is None else shared)
        self.holder: Holder | None = None

    @property
    def is_idle(self) -> bool:
        return bool(self.holder and self.holder.is_idle)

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
