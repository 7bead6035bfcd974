"""Which of the sessions that have had an id a change is meant for."""

import math
from contextlib import suppress

from gradwire.protocol.errors import Invalid, quoted
from gradwire_service.api.call import Call


def created_at(call: Call) -> float | None:
    """The session's `created_at`. It is a header, since 0.1.0 refuses an unknown query field."""
    if (given := call.headers.get(b"gradwire-created-at")) is None:
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(given)):
            return number
    text = quoted(given.decode("latin-1"))
    raise Invalid(f"Gradwire-Created-At must be the session's created_at, and is {text}.")
