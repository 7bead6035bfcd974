"""Which encoding of tensors an Accept header asks for (RFC 9110, section 12.5.1)."""

import re
from functools import lru_cache

from gradwire.protocol import media
from gradwire.protocol.errors import Refused

# Among equals the first wins. Raw is last, since not every session can use it.
_ENCODINGS = (media.JSON, media.SAFETENSORS, media.RAW)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"?')
_WEIGHT = re.compile(r";\s*q\s*=\s*([0-9]*\.?[0-9]+)")


class NotAcceptable(Refused):
    """Accept rules out the encodings that the reply could have."""

    status, code = 406, "not-acceptable"


@lru_cache(maxsize=32)
def choose_encoding(accept: bytes, default: str) -> str:
    """The default, unless Accept names another that it likes as well, or gives the default q=0."""
    weights = _weights(accept)
    wildcard = weights.get("application/*", weights.get("*/*"))
    of_default = weights.get(default, wildcard)
    named = [kind for kind in weights if kind in _ENCODINGS and weights[kind]]
    best = max(named, key=lambda kind: (weights[kind], kind == default), default=None)
    if best and weights[best] >= (of_default or 0):
        return best
    if of_default != 0:
        return default
    for kind in _ENCODINGS:
        if weights.get(kind, wildcard):
            return kind
    raise NotAcceptable(f"Accept rules out every reply. Allow one of {', '.join(_ENCODINGS)}.")


def _weights(accept: bytes) -> dict[str, float]:
    weights = {}
    for choice in _QUOTED.sub("", accept.decode("latin-1").lower()).split(","):
        weight = _WEIGHT.search(choice)
        weights[choice.partition(";")[0].strip()] = float(weight[1]) if weight else 1.0
    return weights
