"""A client's way to its service, through whichever replica is to serve the request."""

import copy
import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from gradwire.protocol import media
from gradwire.protocol.errors import GradwireError, NotFound
from gradwire.transport.effects import Operation
from gradwire.transport.endpoint import Endpoint
from gradwire.transport.fleet import Fleet
from gradwire.transport.messages import Reply, Request
from gradwire.transport.placement import stable_hash
from gradwire.transport.replica import OnReply, Replica
from gradwire.transport.resending import resend

T = TypeVar("T")


class Link:
    """Sends requests to one replica, and to another while that one is dead.

    Threads may share a link, and a forked child may go on using it.
    """

    def __init__(
        self, endpoints: Sequence[Endpoint], timeout: float, patience: float, first_patience: float
    ) -> None:
        self.endpoints = sorted(endpoints, key=lambda endpoint: endpoint.url)
        self.timeout = timeout
        self._patience = patience
        self._first_patience = first_patience
        self._fleet = Fleet(self.endpoints, timeout)
        self._key = self._offset = 0
        self._created_at: float | None = None

    def pinned(self, name: str, offset: int = 0) -> Self:
        """A view that goes to the same replica in every process that has the same URLs.

        Each `offset` is one replica further on. Views share their connections, and what is known of
        each replica's health.
        """
        view = copy.copy(self)
        view._key, view._offset = stable_hash(str(name)), offset
        return view

    def aimed_at(self, created_at: float) -> Self:
        """A view for a change to the session that was made then, or with 0, to a free id.

        A copy of the request that a paused replica serves later then spares a later session.
        """
        view = copy.copy(self)
        view._created_at = created_at
        return view

    @property
    def endpoint(self) -> Endpoint:
        """Where a request would go now."""
        return self._replica().endpoint

    @property
    def uses_own_sockets(self) -> bool:
        return self._replica().uses_own_sockets

    @uses_own_sockets.setter
    def uses_own_sockets(self, value: bool) -> None:
        for replica in self._fleet.replicas:
            replica.uses_own_sockets = value

    @property
    def pipelines(self) -> bool:
        """Whether a request may go out before the one ahead of it is answered."""
        return self._replica().pipelines

    def call(self, method: str, path: str, document: Any = None) -> Operation[Any]:
        """A request and a reply in JSON, resent as needed."""
        return (yield from self.fetch(json_request(method, path, document))).json()

    def fetch(self, request: Request) -> Operation[Reply]:
        """Send a request through httpx, and resend it as needed."""
        return self.deliver(request, self.send)

    def deliver(
        self, request: Request, attempt: Callable[[Request, float], Operation[Reply]]
    ) -> Operation[Reply]:
        """Resend one request. While its caller waits, it is for the session that has the id."""
        created_at = self._created_at
        while True:
            if created_at is not None:
                aim = {"Gradwire-Created-At": str(created_at)}
                request = replace(request, headers={**request.headers, **aim})
            try:
                return (yield from self.resend(partial(attempt, request)))
            except NotFound as error:
                if created_at in (None, found := error.facts.get("created_at", created_at)):
                    raise
                created_at = found

    def resend(self, attempt: Callable[[float], Operation[T]]) -> Operation[T]:
        """Repeat `attempt` until it succeeds, is refused, or has failed for too long.

        `attempt` takes a factor by which to multiply its timeouts. That doubles after each timeout,
        or a service that is only slow would be cut off at the same point every time.
        It may use any views of this link. If a replica fails, the next attempt follows at once.
        """
        return resend(attempt, self._fleet, self._patience, self._first_patience)

    def send(
        self, request: Request, timeout_scale: float, timeout: float | None = None
    ) -> Operation[Reply]:
        """One attempt, through httpx."""
        replica = self._replica()
        sending = replica.send(request, timeout_scale, timeout or self.timeout)
        return self._fleet.watched(replica, sending, timeout_scale)

    def pipeline(
        self,
        requests: Sequence[Request],
        timeout_scale: float,
        timeout: float | None = None,
        on_reply: OnReply | None = None,
        duplex_rate: float | None = None,
    ) -> Operation[Reply]:
        """Make one attempt at a series of requests, and return the last reply.

        They go over the client's own socket if possible. They must be safe to repeat, since a
        connection that closes is replaced at once. `on_reply` gets each reply with its index.
        `duplex_rate` is the link's bytes a second, if as much will come down meanwhile.
        """
        replica, timeout = self._replica(), timeout or self.timeout
        sending = replica.pipeline(requests, timeout_scale, timeout, on_reply, duplex_rate)
        return self._fleet.watched(replica, sending, timeout_scale)

    def pipeline_beside(
        self, requests: Sequence[Request], timeout_scale: float, timeout: float, on_reply: OnReply
    ) -> Operation[None]:
        """As `pipeline`, for requests that run beside others and that the caller can do without.

        It ends quietly at any failure. It never turns to httpx, which would block the others.
        """
        replica = self._replica()
        sending = replica.pipeline_beside(requests, timeout_scale, timeout, on_reply)
        with suppress(GradwireError):
            yield from self._fleet.watched(replica, sending, timeout_scale)

    def close(self) -> Operation[None]:
        """Close the connections to every replica. A later request opens new ones."""
        return self._fleet.close()

    def _replica(self) -> Replica:
        return self._fleet.choose(self._key, self._offset)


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
