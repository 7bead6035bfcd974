"""Copies of a slice's parameters, for callers that come for them after later steps were made."""

import asyncio

from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.replica.memory import InFlight, Party, Reservation

_KEPT_SECONDS = 10


class KeptParams:
    """By stamp. Any may be dropped at any time, and its caller then asks for a newer one."""

    is_idle = True

    def __init__(self, in_flight: InFlight, name: str) -> None:
        self._in_flight, self._party = in_flight, Party(name)
        self._kept: dict[str, tuple[Vector, Reservation]] = {}

    def get(self, stamp: str) -> Vector | None:
        return self._kept[stamp][0] if stamp in self._kept else None

    def add(self, stamp: str, params: Vector, most: int) -> None:
        for oldest in list(self._kept)[: max(0, len(self._kept) + 1 - most)]:
            self._drop(oldest)
        (reservation := self._in_flight.count(params.nbytes, party=self._party)).holder = self
        self._kept[stamp] = params, reservation
        asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._drop, stamp)

    def give_way(self) -> None:
        for stamp in list(self._kept):
            self._drop(stamp)

    def _drop(self, stamp: str) -> None:
        if stamp in self._kept:
            self._kept.pop(stamp)[1].release()
