"""What is stored of a token for one session. It is never the token itself."""

from typing import Literal, NamedTuple

from gradwire_service.sessions.records.base import Frozen

TokenRole = Literal["worker", "viewer"]


class Token(Frozen, frozen=True):
    role: TokenRole
    digests: tuple[str, ...]
    """One for each reply that gave it out, since a resend cannot be told the first secret."""
    created_at: float
    expires_at: float | None = None
    worker: str | None = None
    """The only name that its holder may use."""

    def is_live(self, now: float) -> bool:
        return self.expires_at is None or now < self.expires_at


class Proof(NamedTuple):
    """What a request shows of a token."""

    id: str
    digest: str
