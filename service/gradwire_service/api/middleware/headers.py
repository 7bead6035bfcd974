"""Checks that HTTP requires of a server: Host, repeated headers and conditional requests."""

from collections.abc import Mapping

from starlette.types import Scope

from gradwire.protocol.errors import Refused

# If one of these has two values, a proxy could act on one and the service on the other.
_SINGLE = {
    b"authorization",
    b"content-type",
    b"gradwire-fields",
    b"host",
    b"idempotency-key",
    b"origin",
}
_CONDITIONS = {b"content-range", b"if-match", b"if-none-match", b"if-unmodified-since"}
_INSTEAD = "To guard a change, send step and stamp with a step, or initial=true with params."


class PreconditionFailed(Refused):
    """If-Match names an entity tag, and the API's resources have none."""

    status, code = 412, "precondition-failed"


def merge_repeated(scope: Scope, headers: dict[bytes, bytes]) -> None:
    """Join the values of each repeated header in `headers`. Refuse those that may not repeat."""
    if b"host" not in headers and scope["http_version"] == "1.1":
        raise Refused("An HTTP/1.1 request needs a Host header.")
    if len(headers) == len(scope["headers"]):
        return
    lines: dict[bytes, list[bytes]] = {}
    for name, value in scope["headers"]:
        lines.setdefault(name, []).append(value)
    for name, values in lines.items():
        if name == b"host" and len(values) > 1:
            raise Refused("The request has more than one Host header. Send one.")
        if name in _SINGLE and len(set(values)) > 1:
            raise Refused(f"The request has differing {name.decode().title()} headers. Send one.")
        headers[name] = b", ".join(dict.fromkeys(values))


def check_conditions(scope: Scope, headers: Mapping[bytes, bytes]) -> None:
    """Refuse a request whose condition is false, or is one that the API cannot test.

    Nothing under /v1 has an entity tag or a date of change. So a list of tags always fails
    If-Match, and always passes If-None-Match.
    """
    if _CONDITIONS.isdisjoint(headers) or not scope["path"].startswith("/v1/"):
        return
    if headers.get(b"if-match", b"*") != b"*":
        raise PreconditionFailed(f"Nothing here has an entity tag to fit If-Match. {_INSTEAD}")
    if scope["method"] in ("GET", "HEAD", "OPTIONS"):
        return
    if b"content-range" in headers:
        raise Refused("A body is taken as a whole. Leave Content-Range out.")
    for name in (b"if-match", b"if-none-match", b"if-unmodified-since"):
        if name in headers and (name != b"if-none-match" or b"*" in headers[name]):
            raise Refused(f"This service cannot test that {name.decode().title()}. {_INSTEAD}")
