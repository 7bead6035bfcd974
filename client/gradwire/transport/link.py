"""A client's connections to its service, and what it does when a request fails."""

import json
import logging
import os
import random
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import httpx

from gradwire.protocol import media
from gradwire.protocol.errors import GradwireError, Refused, Unreachable
from gradwire.transport import connection
from gradwire.transport.connection import Connection, Unframed
from gradwire.transport.effects import Call, Operation, Pause
from gradwire.transport.endpoint import CONNECT_SECONDS, Endpoint
from gradwire.transport.messages import Reply, Request
from gradwire.transport.ordinary import Exchange, Pools

T = TypeVar("T")

_IDLE_SECONDS = 30  # Past this, a firewall may have forgotten the connection without a word.
_LONGEST_PAUSE = 2.0
_MOST_STRETCH = 16.0
_NO_PIPELINE_SECONDS = 300  # Not for good, since a service that restarts breaks a pipeline too.
_jitter = random.SystemRandom()  # Not the global generator, whose sequence is the caller's.
_log = logging.getLogger("gradwire")


class Link:
    """Safe to share between threads, and to go on using in a forked child."""

    def __init__(
        self, endpoint: Endpoint, timeout: float, patience: float, first_patience: float
    ) -> None:
        self.endpoint = endpoint
        self.timeout = timeout
        self.is_lean = connection.SUPPORTED and not endpoint.proxy
        self._patience = patience
        self._first_patience = first_patience
        self._has_answered = False
        self._no_pipeline_until = 0.0
        self._forget_connections()

    @property
    def pipelines(self) -> bool:
        """Whether a request may go out before the one ahead of it is answered."""
        return self.is_lean and time.monotonic() >= self._no_pipeline_until

    def call(self, method: str, path: str, document: Any = None) -> Operation[Any]:
        """A request and a reply in JSON, resent as needed."""
        return (yield from self.fetch(json_request(method, path, document))).json()

    def fetch(self, request: Request) -> Operation[Reply]:
        return self.resend(partial(self.send, request))

    def resend(self, attempt: Callable[[float], Operation[T]]) -> Operation[T]:
        """Repeat `attempt` until it succeeds, is refused, or has failed for too long.

        It is given the factor by which to stretch its timeouts. That doubles whenever one runs out,
        or a service that is only slow would be cut off at the same point every time.
        """
        pauses, stretch = None, 1.0
        while True:
            try:
                return (yield from attempt(stretch))
            except Refused:
                raise
            except GradwireError as error:
                if isinstance(error.__cause__, TimeoutError | httpx.TimeoutException):
                    stretch = min(2 * stretch, _MOST_STRETCH)
                if pauses is None:
                    pauses, failing_since = _pauses(), time.monotonic()
                pause = next(pauses) + error.facts.get("retry_after", 0)
                patience = self._patience if self._has_answered else self._first_patience
                failing_for = time.monotonic() - failing_since
                if failing_for + pause >= patience:
                    raise
                if self._has_answered and failing_for < _LONGEST_PAUSE <= failing_for + pause:
                    _log.warning("%s Resending for up to %g s.", error.detail, patience)
            yield Pause(pause)

    def send(
        self, request: Request, stretch: float, timeout: float | None = None
    ) -> Operation[Reply]:
        """One attempt, through httpx."""
        self._leave_parent()
        seconds = stretch * (timeout or self.timeout)
        try:
            reply: Reply = yield Exchange(self._pools, request, seconds, stretch * CONNECT_SECONDS)
        except httpx.RequestError as error:
            raise self._unreachable(error) from error
        self._check(reply)
        return reply

    def pipeline(
        self,
        requests: Sequence[Request],
        stretch: float,
        timeout: float | None = None,
        heard: Callable[[int, Reply], None] | None = None,
    ) -> Operation[Reply]:
        """One attempt at requests that are safe to repeat, the lean way. Gives the last reply."""
        answered = 0
        last: Reply

        def take(reply: Reply) -> None:
            nonlocal answered, last
            self._check(reply)
            if heard:
                heard(answered, reply)
            answered, last = answered + 1, reply

        while self.is_lean and (done := answered) < len(requests):
            batch = requests[done:]
            if len(batch) > 1 and not self.pipelines:
                batch = batch[:1]
            line = idle = self._take_idle()
            try:
                if line is None:
                    line = yield Call(partial(Connection, self.endpoint, stretch * CONNECT_SECONDS))
                yield from line.exchange(batch, take, stretch * (timeout or self.timeout))
            except Unframed as reply:
                self.is_lean = reply.status >= 300  # An error page says nothing of the next reply.
                break
            except OSError as error:
                is_silent = isinstance(error, TimeoutError)
                if line and (is_silent or not idle):
                    self._note_broken(len(batch), answered - done)
                # Servers close connections that idle, or that have carried many requests.
                if is_silent or not (idle or answered > done):
                    raise self._unreachable(error) from error
            else:
                if line.is_open:
                    self._idle.append(line)
                elif not idle:
                    self._note_broken(len(batch), answered - done)
        for request in requests[answered:]:
            take((yield from self.send(request, stretch, timeout)))
        return last

    def close(self) -> Operation[None]:
        self._leave_parent()
        pools, idle = self._pools, self._idle
        self._forget_connections()
        for line in idle:
            line.close()
        yield pools

    def _note_broken(self, sent: int, answered: int) -> None:
        """Behind a proxy that takes one request a connection, all that follows it is wasted."""
        if answered <= 1 < sent:
            self._no_pipeline_until = time.monotonic() + _NO_PIPELINE_SECONDS

    def _check(self, reply: Reply) -> None:
        if reply.status < 300:
            self._has_answered = True
            return
        error = reply.error()
        self._has_answered |= "from_proxy" not in error.facts
        raise error

    def _take_idle(self) -> Connection | None:
        self._leave_parent()
        try:
            while time.monotonic() - (line := self._idle.pop()).used_at > _IDLE_SECONDS:
                line.close()
        except IndexError:
            return None
        return line

    def _leave_parent(self) -> None:
        """A forked child must not speak on its parent's sockets."""
        if self._process != os.getpid():
            self._forget_connections()

    def _forget_connections(self) -> None:
        self._pools = Pools(self.endpoint)
        self._idle: list[Connection] = []
        self._process = os.getpid()

    def _unreachable(self, error: Exception) -> Unreachable:
        advice = "Check that the service is still running."
        if not self._has_answered:
            advice = "Start it with `gradwire serve`, or give its address as url or GRADWIRE_URL."
        cause = str(error).rstrip(".") or type(error).__name__
        return Unreachable(f"No reply from Gradwire at {self.endpoint.url} ({cause}). {advice}")


def json_request(method: str, path: str, document: Any = None) -> Request:
    if document is None:
        return Request(method, path, {})
    text = memoryview(to_json(document).encode())
    return Request(method, path, keyed(media.JSON), len(text), lambda: [[text]])


def keyed(content_type: str | None = None) -> dict[str, str]:
    """The headers of a request that takes effect once, however often it is sent."""
    headers = {"Idempotency-Key": secrets.token_hex(16)}
    return headers | {"Content-Type": content_type} if content_type else headers


def to_json(document: Any, sort_keys: bool = False) -> str:
    return json.dumps(document, separators=(",", ":"), default=_plain, sort_keys=sort_keys)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A setting cannot be a {type(value).__name__}: use what JSON can hold.")


def _pauses() -> Iterator[float]:
    """Doubling, and jittered so that workers do not all come back at the same instant."""
    longest = 0.02
    while True:
        yield longest * _jitter.uniform(0.5, 1)
        longest = min(2 * longest, _LONGEST_PAUSE)
