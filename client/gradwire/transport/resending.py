"""What a client does when an attempt fails: try another replica, pause, or give up."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import httpx

from gradwire.protocol.errors import GradwireError, Refused
from gradwire.transport.effects import Operation, Pause
from gradwire.transport.fleet import Fleet

T = TypeVar("T")

_LONGEST_PAUSE = 2.0
_MAX_TIMEOUT_SCALE = 16.0
_jitter = random.SystemRandom()  # Drawing from the global one would change a seeded run.
_log = logging.getLogger("gradwire")


def resend(
    attempt: Callable[[float], Operation[T]], fleet: Fleet, patience: float, first_patience: float
) -> Operation[T]:
    """Make attempts in passes. A pass goes on without a pause until each replica has failed in it.

    Patience counts from the end of the first pass, so every replica is tried however little it is.
    """
    timeout_scale = 1.0
    began = pass_began = time.monotonic()
    failing_since: float | None = None
    failed, has_timed_out = 0, False
    while True:
        try:
            return (yield from attempt(timeout_scale))
        except Refused:
            raise
        except GradwireError as error:
            has_timed_out |= isinstance(error.__cause__, TimeoutError | httpx.TimeoutException)
            limit = patience if fleet.has_answered else first_patience
            now = time.monotonic()
            failed_before, failed = failed, len(fleet.failed_since(pass_began))
            has_time = failing_since is None or now - failing_since < limit
            if failed_before < failed < len(fleet.replicas) and (has_time or fleet.has_live):
                continue
            if has_timed_out:
                timeout_scale = min(2 * timeout_scale, _MAX_TIMEOUT_SCALE)
            if failing_since is None:
                pauses, failing_since = _pauses(), now
            pause = next(pauses) + error.facts.get("retry_after", 0)
            failing_for = now - failing_since
            fleet.name_replicas_in(error, began)
            if failing_for + pause >= limit:
                raise
            if fleet.has_answered and failing_for < _LONGEST_PAUSE <= failing_for + pause:
                _log.warning("%s Resending for up to %g s.", error.detail, limit)
        yield Pause(pause)
        pass_began, failed, has_timed_out = time.monotonic(), 0, False


def _pauses() -> Iterator[float]:
    """Pauses that double, with jitter so that workers do not all retry at the same instant."""
    longest = 0.02
    while True:
        yield longest * _jitter.uniform(0.5, 1)
        longest = min(2 * longest, _LONGEST_PAUSE)
