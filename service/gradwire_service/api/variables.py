"""Mistakes in the environment that would otherwise start a service other than the one meant."""

import difflib
import re
from collections.abc import Collection, Mapping

from gradwire.protocol.errors import Invalid

_PREFIX = "GRADWIRE"
_OF_OTHERS = {  # The client, the kernel loader and compose's Redis read these.
    "GRADWIRE_TOKEN",
    "GRADWIRE_URL",
    "GRADWIRE_KERNEL_CACHE",
    "GRADWIRE_REDIS_MAXMEMORY",
}
# What Kubernetes and Docker links add for a service named gradwire, gradwire-redis and so on.
_LINK_NAME = re.compile(r"_(SERVICE_(HOST|PORT)|PORT_[0-9]+_|ENV_|NAME$)")
_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://")
_QUOTED = re.compile(r"""(["']).*\1""")
_NEAR = 0.8


def check(environment: Mapping[str, str], known: Collection[str], given: Collection[str]) -> None:
    """`known` names the service's variables, and `given` those that were set, or whose flag was."""
    for name, value in environment.items():
        if name in known and _QUOTED.fullmatch(value.strip()):
            raise Invalid(f"The value of {name} has quotes around it. Take them off.")
        is_link = _LINK_NAME.search(name) or _LINK_VALUE.match(value)
        if not value or is_link or name in known or name in _OF_OTHERS:
            continue
        if (meant := _meant(name, known)) and meant not in given:
            raise Invalid(f"The service does not read {name}. Set {meant}, or unset {name}.")


def _meant(name: str, known: Collection[str]) -> str | None:
    """The known variable that this one misspells or, as GRADWIRE_REDIS_URL does, lengthens."""
    prefix, _, rest = name.upper().partition("_")
    if not difflib.get_close_matches(prefix, [_PREFIX], cutoff=_NEAR):
        return None
    endings = [variable.removeprefix(f"{_PREFIX}_") for variable in known]
    near = difflib.get_close_matches(rest, endings, cutoff=_NEAR)
    near += [ending for ending in endings if rest.startswith(f"{ending}_")]
    return f"{_PREFIX}_{near[0]}" if near else None
