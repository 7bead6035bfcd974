"""How much of the service each name may use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwire.protocol.errors import Overloaded, TooLarge


class Quota(NamedTuple):
    """None leaves only the service's own limit."""

    max_sessions: int | None = None
    max_stored_bytes: int | None = None
    max_in_flight_bytes: int | None = None


@dataclass(frozen=True)
class Quotas:
    by_name: Mapping[str, Quota] = field(default_factory=dict)
    """Has every name that has a token."""

    def of(self, owner: str) -> Quota:
        """Sessions of no name, or of one that was removed, have no quota."""
        return self.by_name.get(owner, _NONE)


_NONE = Quota()


def past_quota(name: str, limit: str, quota: int, facts: str, fix: str) -> TooLarge:
    """The refusal of what would not fit, however often it was sent."""
    return TooLarge(_detail(name, limit, quota, facts, fix), limit=limit, owner=name, quota=quota)


def at_quota(name: str, limit: str, quota: int, facts: str) -> Overloaded:
    """The refusal of what must wait for the name's other requests."""
    detail = _detail(name, limit, quota, facts, "Send this one again shortly")
    return Overloaded(detail, limit=limit, owner=name, quota=quota)


def _detail(name: str, limit: str, quota: int, facts: str, fix: str) -> str:
    return (
        f"{facts}, and the quota {limit} of {name!r} is {quota:,}. "
        f"{fix}, or ask the service's operator to raise that quota."
    )
