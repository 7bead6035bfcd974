"""Requests that a caller names by an Idempotency-Key, and what each was answered at first."""

from typing import Any, NamedTuple

import msgspec

from gradwire.protocol.errors import Invalid

KEPT_FOR_EACH_ROUTE = 1024
BEFORE_DIGEST = "\n"  # A header cannot hold a line break.


class RequestKey(NamedTuple):
    route: str
    key: str
    digest: str
    """A hash of what the request asks for. Empty in what release 0.1.0 stored."""

    @classmethod
    def read(cls, text: str) -> "RequestKey":
        name, _, digest = text.partition(BEFORE_DIGEST)
        route, _, key = name.partition(" ")
        return cls(route, key, digest)

    @property
    def text(self) -> str:
        """As an event holds it."""
        return f"{self.route} {self.key}{BEFORE_DIGEST}{self.digest}"


class FirstReply(msgspec.Struct, array_like=True):
    """Where the session stood once a request had acted.

    A resend gets this again, since a later step would not match the parameters its caller holds.
    """

    digest: str
    step: int
    stamp: str
    updates: int
    lr: float | None

    @property
    def fields(self) -> dict[str, Any]:
        told = {"step": self.step, "stamp": self.stamp, "updates": self.updates}
        return told if self.lr is None else told | {"lr": self.lr}


class Repeats(msgspec.Struct, frozen=True):
    """The latest keys of each route, so that a busy route does not push out another's."""

    by_route: dict[str, dict[str, FirstReply]] = {}

    def plus(self, request: RequestKey, first: FirstReply) -> "Repeats":
        replies = self.by_route.get(request.route, {}) | {request.key: first}
        if len(replies) > KEPT_FOR_EACH_ROUTE:
            del replies[next(iter(replies))]
        return Repeats(self.by_route | {request.route: replies})

    def knows(self, request: RequestKey) -> bool:
        return request.key in self.by_route.get(request.route, {})

    def first_reply(self, request: RequestKey | None) -> FirstReply | None:
        """None unless this is a resend. Raises `Invalid` if another request has used the key."""
        first = request and self.by_route.get(request.route, {}).get(request.key)
        if request and first and first.digest not in ("", request.digest):
            raise Invalid(
                "This Idempotency-Key came before with another request. Give each a new key, "
                "and repeat a key only to resend."
            )
        return first or None
