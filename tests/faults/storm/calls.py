"""The kinds of call that a fault can strike."""

import re

_SESSION = "/sessions/[^/?]+"
_PATTERNS = {
    "create": r"POST /sessions$",
    "step": f"POST {_SESSION}/step",
    "part": f"PUT {_SESSION}/parts/",
    "deltas": f"GET {_SESSION}/deltas/",
    "slice": f"GET {_SESSION}/shards/",
    "show": f"GET {_SESSION}$",
    "patch": f"PATCH {_SESSION}",
    "get params": f"GET {_SESSION}/params",
    "put params": f"PUT {_SESSION}/params",
    "metric": f"POST {_SESSION}/metric",
    "history": f"GET {_SESSION}/history",
    "fork": f"POST {_SESSION}/fork",
    "export": f"GET {_SESSION}/checkpoint",
    "restore": rf"PUT {_SESSION}/checkpoint\?replace",
    "import": f"PUT {_SESSION}/checkpoint",
    "join": f"PUT {_SESSION}/workers/",
    "leave": f"DELETE {_SESSION}/workers/",
    "close": f"POST {_SESSION}/close",
    "roll": f"(GET|POST) {_SESSION}/roll",
    "make token": f"POST {_SESSION}/tokens",
    "list tokens": f"GET {_SESSION}/tokens",
    "revoke token": f"DELETE {_SESSION}/tokens/",
    "reassign": f"POST {_SESSION}/reassign",
    "delete": rf"DELETE {_SESSION}(\?|$)",
}
CALLS = tuple(_PATTERNS)


def kind_of(method, path):
    """None for a health check."""
    if "/v1/" not in path:
        return None
    request = f"{method} /{path.partition('/v1/')[2]}"
    return next(kind for kind, pattern in _PATTERNS.items() if re.match(pattern, request))
