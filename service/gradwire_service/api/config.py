"""How a service is set up."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradwire.protocol.errors import Invalid
from gradwire_service.api.names import Names
from gradwire_service.sessions import Limits


@dataclass(frozen=True, repr=False)
class Config:
    """The application's settings. It has no `repr`, so that no secret reaches a log."""

    redis: str | None
    data: Path
    limits: Limits
    names: Names
    """As they were at the start."""
    allowed_hosts: list[str]
    allow_anonymous: bool
    cors_origins: list[str]
    log_level: str
    plugins: Sequence[str] = ()
    tokens_file: Path | None = None

    def __post_init__(self) -> None:
        for origin in ("*", "null"):  # Any page can have the origin "null", in a sandboxed frame.
            if origin in self.cors_origins and not self.names:
                raise Invalid(
                    f"--cors-origins '{origin}' would let in every web page. "
                    "Set GRADWIRE_TOKENS too."
                )
