"""A client's connections to its service, and what it does when a request fails."""

import json
import logging
import os
import random
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, Literal, TypeVar, get_args

import httpx

from gradwire.protocol import media
from gradwire.protocol.errors import GradwireError, Refused, Unreachable
from gradwire.transport import connection
from gradwire.transport.connection import Connection, NeedsHttpx
from gradwire.transport.effects import BlockingCall, Operation, Pause
from gradwire.transport.endpoint import CONNECT_SECONDS, Endpoint
from gradwire.transport.messages import Reply, Request
from gradwire.transport.send_buffer import send_buffer_for
from gradwire.transport.via_httpx import Exchange, Pools

T = TypeVar("T")
_Lane = Literal["plain", "limited", "beside"]
"""Connections are pooled by use, since TCP learns a connection's speed in each direction apart."""

_IDLE_SECONDS = 30  # After this long, a firewall may have silently dropped a connection.
_LONGEST_PAUSE = 2.0
_MAX_TIMEOUT_SCALE = 16.0
# Pipelining is tried again after this long, since a restart of the service also breaks a pipeline.
_NO_PIPELINE_SECONDS = 300
_jitter = random.SystemRandom()  # Drawing from the global one would change a seeded run.
_log = logging.getLogger("gradwire")


class Link:
    """A client's pool of connections, and its policy for resending.

    Steps and uploads use `Connection` where they can, and all else uses httpx. Threads may share a
    link, and a forked child may go on using it.
    """

    def __init__(
        self, endpoint: Endpoint, timeout: float, patience: float, first_patience: float
    ) -> None:
        self.endpoint = endpoint
        self.timeout = timeout
        self.uses_own_sockets = connection.SUPPORTED and not endpoint.proxy
        self._patience = patience
        self._first_patience = first_patience
        self._has_answered = False
        self._no_pipeline_until = 0.0
        self._round_trip = CONNECT_SECONDS
        self._forget_connections()

    @property
    def pipelines(self) -> bool:
        """Whether a request may go out before the one ahead of it is answered."""
        return self.uses_own_sockets and time.monotonic() >= self._no_pipeline_until

    def call(self, method: str, path: str, document: Any = None) -> Operation[Any]:
        """A request and a reply in JSON, resent as needed."""
        return (yield from self.fetch(json_request(method, path, document))).json()

    def fetch(self, request: Request) -> Operation[Reply]:
        """Send a request through httpx, and resend it as needed."""
        return self.resend(partial(self.send, request))

    def resend(self, attempt: Callable[[float], Operation[T]]) -> Operation[T]:
        """Repeat `attempt` until it succeeds, is refused, or has failed for too long.

        `attempt` takes a factor by which to multiply its timeouts. That doubles after each timeout,
        or a service that is only slow would be cut off at the same point every time.
        """
        pauses, timeout_scale = None, 1.0
        while True:
            try:
                return (yield from attempt(timeout_scale))
            except Refused:
                raise
            except GradwireError as error:
                if isinstance(error.__cause__, TimeoutError | httpx.TimeoutException):
                    timeout_scale = min(2 * timeout_scale, _MAX_TIMEOUT_SCALE)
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
        self, request: Request, timeout_scale: float, timeout: float | None = None
    ) -> Operation[Reply]:
        """One attempt, through httpx."""
        self._reset_if_forked()
        seconds = timeout_scale * (timeout or self.timeout)
        try:
            reply: Reply = yield Exchange(
                self._pools, request, seconds, timeout_scale * CONNECT_SECONDS
            )
        except httpx.RequestError as error:
            raise self._unreachable(error) from error
        self._check(reply)
        return reply

    def pipeline(
        self,
        requests: Sequence[Request],
        timeout_scale: float,
        timeout: float | None = None,
        on_reply: Callable[[int, Reply], None] | None = None,
        duplex_rate: float | None = None,
    ) -> Operation[Reply]:
        """Make one attempt at a series of requests, and return the last reply.

        They go over the client's own socket if possible. They must be safe to repeat, since a
        connection that closes is replaced at once. `on_reply` gets each reply with its index.
        `duplex_rate` is the link's bytes a second, if as much will come down meanwhile.
        """
        replies = _Replies(self._check, on_reply)
        seconds = timeout_scale * (timeout or self.timeout)
        limit = None
        if duplex_rate and not self.endpoint.is_local:
            limit = send_buffer_for(duplex_rate, self._round_trip)
        lane: _Lane = "limited" if limit else "plain"
        yield from self._on_socket(requests, replies, timeout_scale, seconds, lane, limit)
        for request in requests[replies.count :]:
            replies.take((yield from self.send(request, timeout_scale, timeout)))
        return replies.last

    def pipeline_beside(
        self,
        requests: Sequence[Request],
        timeout_scale: float,
        timeout: float,
        on_reply: Callable[[int, Reply], None],
    ) -> Operation[None]:
        """As `pipeline`, for requests that run beside others and that the caller can do without.

        It ends quietly at any failure. It never turns to httpx, which would block the others.
        """
        replies, seconds = _Replies(self._check, on_reply), timeout_scale * timeout
        with suppress(GradwireError):
            yield from self._on_socket(requests, replies, timeout_scale, seconds, "beside")

    def close(self) -> Operation[None]:
        self._reset_if_forked()
        pools, idle = self._pools, self._idle
        self._forget_connections()
        for conn in chain(*idle.values()):
            conn.close()
        yield pools

    def _on_socket(
        self,
        requests: Sequence[Request],
        replies: "_Replies",
        timeout_scale: float,
        seconds: float,
        lane: _Lane,
        send_buffer: int | None = None,
    ) -> Operation[None]:
        """Send the requests until all are answered, or the rest need httpx."""
        while self.uses_own_sockets and (done := replies.count) < len(requests):
            batch = requests[done:]
            if len(batch) > 1 and not self.pipelines:
                batch = batch[:1]
            conn = idle = self._take_idle(lane)
            try:
                if conn is None:
                    conn = yield BlockingCall(
                        partial(Connection, self.endpoint, timeout_scale * CONNECT_SECONDS)
                    )
                    self._round_trip = min(self._round_trip, conn.seconds_to_connect)
                if send_buffer:
                    conn.limit_sending(send_buffer)
                yield from conn.exchange(batch, replies.take, seconds)
            except NeedsHttpx as reply:
                # After a success, stay with httpx. An error page says nothing about normal replies.
                self.uses_own_sockets = reply.status >= 300
                return
            except OSError as error:
                is_silent = isinstance(error, TimeoutError)
                if conn and (is_silent or not idle):
                    self._note_broken(len(batch), replies.count - done)
                # Reconnect at once if the connection was idle or has answered, since servers
                # routinely close those.
                if is_silent or not (idle or replies.count > done):
                    raise self._unreachable(error) from error
            else:
                if conn.is_open:
                    self._idle[lane].append(conn)
                elif not idle:
                    self._note_broken(len(batch), replies.count - done)

    def _note_broken(self, sent: int, answered: int) -> None:
        """Stop pipelining for a while if a connection closed by its first reply.

        Some proxies take one request on each connection, and everything sent after it is wasted.
        """
        if answered <= 1 < sent:
            self._no_pipeline_until = time.monotonic() + _NO_PIPELINE_SECONDS

    def _check(self, reply: Reply) -> None:
        if reply.status < 300:
            self._has_answered = True
            return
        error = reply.error()
        self._has_answered |= "from_proxy" not in error.facts
        raise error

    def _take_idle(self, lane: _Lane) -> Connection | None:
        self._reset_if_forked()
        try:
            while time.monotonic() - (conn := self._idle[lane].pop()).used_at > _IDLE_SECONDS:
                conn.close()
        except IndexError:
            return None
        return conn

    def _reset_if_forked(self) -> None:
        """Drop the connections in a forked child, which must not use its parent's sockets."""
        if self._process != os.getpid():
            self._forget_connections()

    def _forget_connections(self) -> None:
        self._pools = Pools(self.endpoint)
        self._idle: dict[_Lane, list[Connection]] = {lane: [] for lane in get_args(_Lane)}
        self._process = os.getpid()

    def _unreachable(self, error: Exception) -> Unreachable:
        advice = "Check that the service is still running."
        if not self._has_answered:
            advice = "Start it with `gradwire serve`, or give its address as url or GRADWIRE_URL."
        cause = str(error).rstrip(".") or type(error).__name__
        return Unreachable(f"No reply from Gradwire at {self.endpoint.url} ({cause}). {advice}")


class _Replies:
    """Checks and counts the replies to a series of requests."""

    last: Reply

    def __init__(
        self, check: Callable[[Reply], None], on_reply: Callable[[int, Reply], None] | None
    ) -> None:
        self._check, self._on_reply = check, on_reply
        self.count = 0

    def take(self, reply: Reply) -> None:
        self._check(reply)
        if self._on_reply:
            self._on_reply(self.count, reply)
        self.count, self.last = self.count + 1, reply


def json_request(method: str, path: str, document: Any = None) -> Request:
    if document is None:
        return Request(method, path, {})
    text = memoryview(to_json(document).encode())
    return Request(method, path, idempotent_headers(media.JSON), len(text), lambda: [[text]])


def idempotent_headers(content_type: str | None = None) -> dict[str, str]:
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
    """Pauses that double, with jitter so that workers do not all retry at the same instant."""
    longest = 0.02
    while True:
        yield longest * _jitter.uniform(0.5, 1)
        longest = min(2 * longest, _LONGEST_PAUSE)
