"""Settings written as KEY=VALUE, in a query string or on the command line."""

import json
from typing import Any


def assign(settings: dict[str, Any], key: str, value: Any) -> None:
    """Merge in one setting. The key `optimizer.lr` stands for `{"optimizer": {"lr": ...}}`."""
    name, _, rest = key.partition(".")
    old = settings.get(name)
    if rest:
        settings[name] = _as_object(old)
        if name == "bounds":  # Its keys name tensors, and those have dots of their own.
            settings[name][rest] = value
        else:
            assign(settings[name], rest, value)
    elif isinstance(old, dict) and isinstance(value, str | dict):
        old.update(_as_object(value))
    else:
        settings[name] = value


def json_or_word(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _as_object(value: Any) -> dict[str, Any]:
    """A name stands for `{"name": name}`, so that `optimizer=sgd` can be given options."""
    if isinstance(value, str):
        return {"name": value}
    return value if isinstance(value, dict) else {}
