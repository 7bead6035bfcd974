"""A client's replicas: which one takes a request, and the thread that has them checked."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from gradwire.protocol.errors import GradwireError
from gradwire.transport.effects import Operation
from gradwire.transport.endpoint import Endpoint
from gradwire.transport.health import Health, is_replicas_fault
from gradwire.transport.placement import place
from gradwire.transport.replica import Replica, advice

T = TypeVar("T")

_TICK_SECONDS = 0.25


class Fleet:
    """What the views of a link share. A lone replica is never watched, and never counts as dead.

    It takes no lock, so neither a fork nor Ctrl-C can leave one held. A race between threads costs
    at most one more attempt or check.
    """

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        self.replicas = [Replica(endpoint) for endpoint in endpoints]
        watched = self.replicas if len(endpoints) > 1 else []
        self._health = {replica: Health(replica, timeout) for replica in watched}
        self._process = os.getpid()
        self._ticker: object | None = None
        """Identifies the one thread that is to go on running."""

    @property
    def has_answered(self) -> bool:
        return any(replica.has_answered for replica in self.replicas)

    @property
    def has_live(self) -> bool:
        return any(health.is_alive for health in self._health.values())

    def choose(self, key: int, offset: int) -> Replica:
        if not self._health:
            return self.replicas[0]
        if any(alive := [health.is_alive for health in self._health.values()]):
            return self.replicas[place(key, offset, alive)]
        # When all are dead, they take turns.
        return min(self._health.values(), key=lambda health: health.failed_at).replica

    def watched(
        self, replica: Replica, sending: Operation[T], timeout_scale: float
    ) -> Operation[T]:
        """An attempt on this replica, whose failure every view will know of."""
        if not self._health:
            return sending
        if self._ticker is None or self._process != os.getpid():
            self._start_ticker()
        return self._health[replica].watch(sending, timeout_scale)

    def failed_since(self, moment: float) -> list[Health]:
        return [health for health in self._health.values() if health.failed_at >= moment]

    def name_replicas_in(self, error: GradwireError, since: float) -> None:
        """Make a replica's error tell of each one that has failed since that time."""
        if is_replicas_fault(error) and (failed := self.failed_since(since)):
            causes = ", ".join(f"{each.replica.endpoint.url} ({each.failure})" for each in failed)
            error.detail = f"Gradwire failed at {causes}. {advice(self.has_answered)}"
            error.args = (error.detail,)

    def close(self) -> Operation[None]:
        self._ticker = None
        for replica in self.replicas:
            yield from replica.close()

    def _start_ticker(self) -> None:
        if self._process != os.getpid():
            for health in self._health.values():
                health.forget_threads()
        self._process = os.getpid()
        self._ticker = ticker = object()
        _start_thread(partial(self._tick, weakref.ref(self), ticker))

    @staticmethod
    def _tick(reference: Callable[[], "Fleet | None"], ticker: object) -> None:
        """The reference is weak, so that a client that is never closed can still be collected."""
        while (fleet := reference()) and fleet._ticker is ticker:
            fleet._start_checks()
            del fleet
            time.sleep(_TICK_SECONDS)

    def _start_checks(self) -> None:
        """Each has a thread of its own, so that a silent replica delays no other's check."""
        for health in self._health.values():
            if not health.is_being_checked and health.needs_check:
                health.is_being_checked = True
                if not _start_thread(partial(health.check, partial(self._has_other, health))):
                    health.is_being_checked = False

    def _has_other(self, than: Health) -> bool:
        return any(health.is_alive for health in self._health.values() if health is not than)


def _start_thread(target: Callable[[], None]) -> bool:
    with suppress(RuntimeError):  # Python starts no threads while it exits.
        threading.Thread(target=target, name="gradwire-health", daemon=True).start()
        return True
    return False
