"""The connections to one replica of the service, and single attempts at requests over them."""

import math
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Literal, get_args

import httpx

from gradwire.protocol.errors import Unreachable
from gradwire.transport import connection
from gradwire.transport.connection import Connection, NeedsHttpx
from gradwire.transport.effects import BlockingCall, Operation
from gradwire.transport.endpoint import CONNECT_SECONDS, Endpoint
from gradwire.transport.messages import Reply, Request
from gradwire.transport.open_sockets import OpenSockets
from gradwire.transport.send_buffer import send_buffer_for
from gradwire.transport.via_httpx import Exchange, Pools

OnReply = Callable[[int, Reply], None]
_Lane = Literal["plain", "limited", "beside"]
"""Connections are pooled by use, since TCP learns a connection's speed in each direction apart."""

_IDLE_SECONDS = 30  # After this long, a firewall may have silently dropped a connection.
# Pipelining is tried again after this long, since a restart of the service also breaks a pipeline.
_NO_PIPELINE_SECONDS = 300
_HUNG_UP = "it answered neither the request nor a health check"


class _Connection(Connection):
    """A connection that `OpenSockets` can hold."""

    def fileno(self) -> int:
        return self._socket.fileno()


class Replica:
    """A pool of connections to one URL. `Link` documents the ways to send.

    Steps and uploads use `Connection` where they can, and all else uses httpx. Threads may share a
    pool, and a forked child may go on using it.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.uses_own_sockets = connection.SUPPORTED and not endpoint.proxy
        self.has_answered = False
        self.succeeded_at = -math.inf
        self._hang_ups = 0
        self._no_pipeline_until = 0.0
        self._round_trip = CONNECT_SECONDS
        self._forget_connections()

    @property
    def pipelines(self) -> bool:
        return self.uses_own_sockets and time.monotonic() >= self._no_pipeline_until

    def send(self, request: Request, timeout_scale: float, timeout: float) -> Operation[Reply]:
        self._reset_if_forked()
        hang_ups = self._hang_ups
        try:
            reply: Reply = yield Exchange(
                self._pools, request, timeout_scale * timeout, timeout_scale * CONNECT_SECONDS
            )
        except httpx.RequestError as error:
            cause = error if hang_ups == self._hang_ups else TimeoutError(_HUNG_UP)
            raise self._unreachable(cause) from cause
        self._check(reply)
        return reply

    def pipeline(
        self,
        requests: Sequence[Request],
        timeout_scale: float,
        timeout: float,
        on_reply: OnReply | None,
        duplex_rate: float | None,
    ) -> Operation[Reply]:
        replies = _Replies(self._check, on_reply)
        seconds = timeout_scale * timeout
        limit = None
        if duplex_rate and not self.endpoint.is_local:
            limit = send_buffer_for(duplex_rate, self._round_trip)
        lane: _Lane = "limited" if limit else "plain"
        yield from self._on_socket(requests, replies, timeout_scale, seconds, lane, limit)
        for request in requests[replies.count :]:
            replies.take((yield from self.send(request, timeout_scale, timeout)))
        return replies.last

    def pipeline_beside(
        self, requests: Sequence[Request], timeout_scale: float, timeout: float, on_reply: OnReply
    ) -> Operation[None]:
        replies, seconds = _Replies(self._check, on_reply), timeout_scale * timeout
        return self._on_socket(requests, replies, timeout_scale, seconds, "beside")

    def hang_up(self) -> None:
        """From any thread, end each request that is under way as if it had timed out."""
        self._reset_if_forked()
        self._hang_ups += 1
        self._sockets.shut_down()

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
            hang_ups = self._hang_ups
            try:
                if conn is None:
                    conn = yield BlockingCall(
                        partial(_Connection, self.endpoint, timeout_scale * CONNECT_SECONDS)
                    )
                    self._sockets.add(conn)
                    self._round_trip = min(self._round_trip, conn.seconds_to_connect)
                if send_buffer:
                    conn.limit_sending(send_buffer)
                yield from conn.exchange(batch, replies.take, seconds)
            except NeedsHttpx as reply:
                # After a success, stay with httpx. An error page says nothing about normal replies.
                self.uses_own_sockets = reply.status >= 300
                return
            except OSError as error:
                if hang_ups != self._hang_ups:
                    silence = TimeoutError(_HUNG_UP)
                    raise self._unreachable(silence) from silence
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
            self.has_answered, self.succeeded_at = True, time.monotonic()
            return
        error = reply.error()
        self.has_answered |= "from_proxy" not in error.facts
        raise error

    def _take_idle(self, lane: _Lane) -> _Connection | None:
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
        self._sockets = OpenSockets()
        self._pools = Pools(self.endpoint, self._sockets)
        self._idle: dict[_Lane, list[_Connection]] = {lane: [] for lane in get_args(_Lane)}
        self._process = os.getpid()

    def _unreachable(self, error: Exception) -> Unreachable:
        place = f"{self.endpoint.url} ({in_brief(error)})"
        return Unreachable(f"No reply from Gradwire at {place}. {advice(self.has_answered)}")


def in_brief(error: BaseException) -> str:
    return str(error).rstrip(".") or type(error).__name__


def advice(has_answered: bool) -> str:
    """What to do about a service that gives no reply."""
    if has_answered:
        return "Check that the service is still running."
    return "Start it with `gradwire serve`, or give its address as url or GRADWIRE_URL."


class _Replies:
    """Checks and counts the replies to a series of requests."""

    last: Reply

    def __init__(self, check: Callable[[Reply], None], on_reply: OnReply | None) -> None:
        self._check, self._on_reply = check, on_reply
        self.count = 0

    def take(self, reply: Reply) -> None:
        self._check(reply)
        if self._on_reply:
            self._on_reply(self.count, reply)
        self.count, self.last = self.count + 1, reply
