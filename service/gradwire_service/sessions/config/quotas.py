"""How much of the service each name may use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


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
