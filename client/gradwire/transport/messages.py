"""Requests and replies, independent of the transport that sends them."""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, BinaryIO

from gradwire.protocol import errors

Batches = Iterable[list[memoryview]]
"""A body's bytes, as batches that are each written at once. They may be produced lazily."""

# The error for a status that comes from a proxy, without a Gradwire problem in the body.
_BARE_STATUSES: dict[int, type[errors.GradwireError]] = {
    401: errors.Unauthorized,
    403: errors.Forbidden,
    408: errors.UploadStalled,
    413: errors.TooLarge,
    429: errors.Overloaded,
}


class Withdrawn(Exception):
    """From a request's `query`: send neither it nor those after it."""


@dataclass(slots=True)
class Request:
    method: str
    path: str
    """The path after /v1, with the query string."""
    headers: Mapping[str, str]
    length: int = 0
    body: Callable[[], Batches] = tuple
    """Called again whenever the request is sent again."""
    into: memoryview | None = None
    """Memory to receive the reply's body into. If it is used, it becomes `Reply.body`."""
    sink: BinaryIO | None = None
    """A file to write the body of a successful reply to."""
    query: Callable[[], str] = str
    """Gives the rest of the path just before each send. It may block until that is known."""

    @property
    def target(self) -> str:
        return self.path + self.query()


@dataclass(slots=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    """The names are in lower case."""
    body: memoryview

    def json(self) -> Any:
        try:
            return json.loads(bytes(self.body))
        except ValueError:
            raise errors.GradwireError(
                f"The reply is not Gradwire's: {self._excerpt()}. Check the URL."
            ) from None

    def error(self) -> errors.GradwireError:
        """The exception for a reply that is not a success."""
        error = self._own_error() or self._foreign_error()
        if "retry-after" in self.headers:
            with suppress(ValueError, OverflowError):
                error.facts["retry_after"] = self._retry_after()
        return error

    def _retry_after(self) -> float:
        """Retry-After in seconds. A date is measured from the reply's Date, as clocks differ."""
        if (text := self.headers["retry-after"]).isdecimal():
            return int(text)
        now = _seconds(self.headers["date"]) if "date" in self.headers else time.time()
        return max(_seconds(text) - now, 0)

    def _own_error(self) -> errors.GradwireError | None:
        """The error in a problem that Gradwire sent.

        Gateways send problems too, but theirs say nothing about what the service did.
        """
        if self.headers.get("content-type", "").lower().startswith(errors.PROBLEM_TYPE):
            with suppress(ValueError, KeyError, TypeError):
                problem = json.loads(bytes(self.body))
                if str(problem["type"]).startswith(errors.TYPE_PREFIX):
                    return errors.GradwireError.from_problem(problem)
        return None

    def _foreign_error(self) -> errors.GradwireError:
        kind = errors.Unreachable if self.status >= 500 else errors.Refused
        advice = f"Check the URL. It said {self._excerpt()}."
        if self.status == 413:
            advice = "Raise its limit on the size of a body (client_max_body_size in nginx)."
        elif self.status >= 500:
            advice = "Check that the service behind it is running."
        elif "location" in self.headers:
            advice = f"Use the URL that it redirects to, {self.headers['location']}."
        error = _BARE_STATUSES.get(self.status, kind)(
            f"A proxy or another server answered {self.status} in place of Gradwire. {advice}",
            from_proxy=True,
        )
        error.status = self.status
        return error

    def _excerpt(self) -> str:
        return errors.quoted(bytes(self.body[:100]).decode(errors="replace"))


def _seconds(date: str) -> float:
    """An HTTP date as Unix time. All three of its forms are in GMT, even the one that omits it."""
    return parsedate_to_datetime(date).replace(tzinfo=UTC).timestamp()
