"""Refuses misspelled or quoted variables, which would silently misconfigure the service."""

import difflib
import re
from collections.abc import Collection, Mapping

from gradwire.protocol.errors import Invalid

_PREFIX = "GRADWIRE"
_READ_ELSEWHERE = {  # The client, the kernel loader and compose's Redis read these.
    "GRADWIRE_TOKEN",
    "GRADWIRE_URL",
    "GRADWIRE_KERNEL_CACHE",
    "GRADWIRE_REDIS_MAXMEMORY",
}
# What Kubernetes and Docker links add for a service named gradwire, gradwire-redis and so on.
_LINK_NAME = re.compile(r"_(SERVICE_(HOST|PORT)|PORT_[0-9]+_|ENV_|NAME$)")
_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://")
_QUOTED = re.compile(r"""(["']).*\1""")
_SIMILARITY = 0.8


def check(environment: Mapping[str, str], known: Collection[str], given: Collection[str]) -> None:
    """`known` names the service's variables, and `given` those that were set, or whose flag was."""
    for name, value in environment.items():
        if name in known and _QUOTED.fullmatch(value.strip()):
            raise Invalid(f"The value of {name} has quotes around it. Take them off.")
        is_link = _LINK_NAME.search(name) or _LINK_VALUE.match(value)
        if not value or is_link or name in known or name in _READ_ELSEWHERE:
            continue
        if (meant := _meant(name, known)) and meant not in given:
            raise Invalid(f"The service does not read {name}. Set {meant}, or unset {name}.")


def _meant(name: str, known: Collection[str]) -> str | None:
    """The known variable that `name` misspells, or extends as GRADWIRE_REDIS_URL does."""
    prefix, _, rest = name.upper().partition("_")
    if not difflib.get_close_matches(prefix, [_PREFIX], cutoff=_SIMILARITY):
        return None
    endings = [variable.removeprefix(f"{_PREFIX}_") for variable in known]
    near = difflib.get_close_matches(rest, endings, cutoff=_SIMILARITY)
    near += [ending for ending in endings if rest.startswith(f"{ending}_")]
    return f"{_PREFIX}_{near[0]}" if near else None
