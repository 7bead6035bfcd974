"""How a service is set up."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradwire.protocol.errors import Invalid
from gradwire_service.sessions import Limits

_TOKEN = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]{0,63})\s*:\s*([!-~]+)")
_SHORTEST_SECRET = 10
_FEWEST_DISTINCT = 5
# In quotes, or a variable that nothing expanded: $NAME, ${NAME}, $(NAME), %NAME% or {{name}}.
_PLACEHOLDER = re.compile(r"""(["']).*\1|\$[A-Z_][A-Z0-9_]*|\$[({].*[)}]|%\w+%|\{\{.*\}\}|<.*>""")


@dataclass(frozen=True, repr=False)
class Config:
    """The application's settings. It has no `repr`, so that no secret reaches a log."""

    redis: str | None
    data: Path
    limits: Limits
    owners: dict[str, str]
    """The owner's name for each token's secret. If it is empty, callers are anonymous."""
    allowed_hosts: list[str]
    allow_anonymous: bool
    cors_origins: list[str]
    log_level: str
    plugins: Sequence[str] = ()

    def __post_init__(self) -> None:
        for origin in ("*", "null"):  # Any page can have the origin "null", in a sandboxed frame.
            if origin in self.cors_origins and not self.owners:
                raise Invalid(
                    f"--cors-origins '{origin}' would let in every web page. "
                    "Set GRADWIRE_TOKENS too."
                )


def read_tokens(text: str) -> dict[str, str]:
    """Map each secret to its name. Empty text is refused: it often means an unset variable."""
    owners: dict[str, str] = {}
    for place, entry in enumerate(filter(None, map(str.strip, text.split(","))), 1):
        if not (token := _TOKEN.fullmatch(entry)):
            raise Invalid(
                f"Entry {place} of GRADWIRE_TOKENS is not name:secret. A name has letters, digits, "
                "'.', '_' and '-'; a secret has ASCII without spaces or commas."
            )
        _check_secret(token[1], token[2], place)
        if owners.setdefault(token[2], token[1]) != token[1]:
            raise Invalid(f"Entry {place} of GRADWIRE_TOKENS has the secret of another name.")
    if not owners:
        raise Invalid("GRADWIRE_TOKENS is set but holds no name:secret. Fill it in, or unset it.")
    return owners


def _check_secret(name: str, secret: str, place: int) -> None:
    if _PLACEHOLDER.fullmatch(secret):
        raise Invalid(
            f"Entry {place} of GRADWIRE_TOKENS has quotes or a placeholder for its secret. "
            "Give the secret itself."
        )
    if len(secret) < _SHORTEST_SECRET or len(set(secret)) < _FEWEST_DISTINCT or secret == name:
        raise Invalid(
            f"Entry {place} of GRADWIRE_TOKENS has a secret that is easy to guess. It needs "
            f"{_SHORTEST_SECRET} characters, {_FEWEST_DISTINCT} of them different, and cannot be "
            "its name. Make one with: openssl rand -hex 24"
        )
