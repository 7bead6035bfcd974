"""Whether one of several replicas counts as dead, from its requests and from health checks."""

import logging
import math
import time
from collections.abc import Callable
from typing import TypeVar

import httpx

from gradwire.protocol.errors import GradwireError, Unavailable, Unreachable
from gradwire.transport.effects import Operation
from gradwire.transport.open_sockets import OpenSockets
from gradwire.transport.replica import Replica, in_brief
from gradwire.transport.via_httpx import Pools

T = TypeVar("T")

_QUIET_SECONDS = 1.0  # A request waits this long before its replica is checked.
_CHECK_SECONDS = 5.0  # Parsing a large body can keep a live replica from answering for seconds.
_FIRST_REST_SECONDS = 0.25
_LONGEST_REST_SECONDS = 16.0
_log = logging.getLogger("gradwire")


def is_replicas_fault(error: GradwireError) -> bool:
    """Whether another replica might do better.

    A plain 503 comes from one that is shutting down or has lost its store. Missing workers and a
    full store have their own types, and would be the same anywhere.
    """
    return type(error) in (Unreachable, Unavailable)


class Health:
    """A replica is dead from a failure until it passes a check or answers a later request.

    A timeout alone would find a paused replica too late, since a worker's includes the wait for
    its round. So a replica that keeps a request waiting is checked on another connection.
    """

    def __init__(self, replica: Replica, timeout: float) -> None:
        self.replica = replica
        self.is_alive = True
        self.failed_at = -math.inf
        self.failure = ""
        """The cause of the latest failure."""
        self._check_seconds = min(timeout, _CHECK_SECONDS)
        self._checked_at = -math.inf
        self._rest = 0.0
        """The wait before a dead replica is checked. It grows until a request succeeds."""
        self.forget_threads()

    def forget_threads(self) -> None:
        self.is_being_checked = False
        self._waiting: dict[object, tuple[float, float]] = {}
        """When each request under way began, and its timeout scale."""

    def watch(self, sending: Operation[T], timeout_scale: float) -> Operation[T]:
        """Run an attempt on this replica, and learn from how it ends."""
        began = time.monotonic()
        try:
            self._waiting[sending] = began, timeout_scale
            result = yield from sending
        except GradwireError as error:
            if is_replicas_fault(error):
                self._note_failure(_cause_of(error))
            raise
        finally:
            self._waiting.pop(sending, None)
        # An earlier request proves nothing: a replica that is shutting down still finishes those.
        if self._rest and self.failed_at < began <= self.replica.succeeded_at:
            self.is_alive, self._rest = True, 0.0
        return result

    @property
    def needs_check(self) -> bool:
        now = time.monotonic()
        if not self.is_alive and now >= max(self.failed_at, self._checked_at) + self._rest:
            return True
        oldest = min((began for began, _ in self._waiting.copy().values()), default=now)
        return now >= max(oldest, self.replica.succeeded_at, self._checked_at) + _QUIET_SECONDS

    def check(self, is_another_alive: Callable[[], bool]) -> None:
        """Blocks. Revive a dead replica that is ready, or hang up on one that is silent."""
        began, was_alive = time.monotonic(), self.is_alive
        try:
            status = self._status_of("/healthz" if was_alive else "/readyz")
            # A proxy in front may refuse these routes. Only a real request can then tell.
            if status is not None and status < 500:
                self.is_alive |= self.failed_at < began
                return
            if not was_alive:
                self._rest_longer()
            # With nowhere else to go, a request is better off waiting out its own timeout.
            if status is None and self.replica.succeeded_at < began and is_another_alive():
                if self.is_alive:
                    self._note_failure("it did not answer a health check")
                self.replica.hang_up()
        finally:
            self._checked_at, self.is_being_checked = time.monotonic(), False

    def _status_of(self, route: str) -> int | None:
        endpoint = self.replica.endpoint
        scale = max((scale for _, scale in self._waiting.copy().values()), default=1)
        try:
            with Pools(endpoint, OpenSockets()).sync_client as http:
                reply = http.get(endpoint.url + route, timeout=scale * self._check_seconds)
        except httpx.RequestError:
            return None
        return reply.status_code

    def _note_failure(self, cause: str) -> None:
        was_alive, is_news = self.is_alive, not self._rest
        self.failure, self.failed_at, self.is_alive = cause, time.monotonic(), False
        if was_alive:
            self._rest_longer()
        if is_news:
            # If no replica ever answers, the caller's error says it all.
            level = logging.WARNING if self.replica.has_answered else logging.INFO
            _log.log(level, "The replica at %s failed (%s).", self.replica.endpoint.url, cause)

    def _rest_longer(self) -> None:
        self._rest = min(2 * self._rest or _FIRST_REST_SECONDS, _LONGEST_REST_SECONDS)


def _cause_of(error: GradwireError) -> str:
    if "from_proxy" in error.facts:
        return f"a proxy or another server answered {error.status}"
    return in_brief(error.__cause__ or error)
