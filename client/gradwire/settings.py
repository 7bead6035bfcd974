"""A session's settings as Python programs write them, and as the service takes them."""

import math
from collections.abc import Mapping
from typing import Any

from gradwire.bounds import Setting, Shapes, to_setting


def for_service(
    settings: Mapping[str, Any], shapes: Shapes, held_bounds: Setting | None = None
) -> dict[str, Any]:
    """A copy with `bounds` by name, and with null for an infinite `max_steps`.

    The service merges a change into `held_bounds` by name. Bounds without names cover every
    parameter, so they remove those.
    """
    sent = dict(settings)
    if (given := settings.get("bounds")) is not None:
        removals = {} if isinstance(given, Mapping) else dict.fromkeys(held_bounds or ())
        sent["bounds"] = removals | to_setting(given, shapes)
    if isinstance(stop := settings.get("stop"), Mapping) and stop.get("max_steps") == math.inf:
        sent["stop"] = {**stop, "max_steps": None}
    return sent


def with_shards(settings: Mapping[str, Any], shards: int | None) -> dict[str, Any]:
    """A copy with these shards. The default is left out, since a 0.1.0 service would refuse it."""
    others = {key: value for key, value in settings.items() if key != "shards"}
    return others if shards in (None, 1) else others | {"shards": shards}


def chosen_name(setting: Any) -> str:
    """Of a rule, given as a name or as a mapping. In lower case, and empty if it has none."""
    name = setting.get("name") if isinstance(setting, Mapping) else setting
    return name.lower() if isinstance(name, str) else ""
