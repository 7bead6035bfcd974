"""Who sent a request."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Caller:
    name: str = ""
    """Empty without a token."""
    is_admin: bool = False


ANONYMOUS = Caller()
