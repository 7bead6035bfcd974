"""Settings that count rounds, converted for a session that makes one update for each fragment."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradwire.local_rounds.streaming.plan import Plan
from gradwire.protocol.errors import Invalid
from gradwire.session import Document

_SCHEDULE_COUNTS = (
    *("warmup_steps", "total_steps", "decay_steps", "steps", "boundaries", "every"),
    *("step_size_up", "step_size_down"),
)
_DEFAULT_COUNTS: dict[str, Document] = {"cyclic": {"step_size_up": 2000}}


def in_updates(settings: Mapping[str, Any], plan: Plan, present: Mapping[str, Any]) -> Document:
    """The settings to create or patch a session with. Raises `Invalid` if they cannot stream.

    `present` has the settings that a patch changes, and is empty for a creation.
    """
    schedule = settings.get("schedule")
    schedule = {"name": schedule} if isinstance(schedule, str) else schedule
    name = str(schedule.get("name")).lower() if isinstance(schedule, Mapping) else ""
    if name == "hunt" and (plan.fragments > 1 or plan.delay):
        raise Invalid(
            "The hunt schedule judges each update by the next loss, so it cannot work with "
            "fragments or a delay. Find the rate without them."
        )
    if plan.fragments == 1:
        return dict(settings)
    _refuse_whole_model_settings(settings)

    def longer(count: Any) -> Any:
        return count * plan.fragments

    def slower(decay: Any) -> Any:
        return abs(decay) ** (1 / plan.fragments) * np.sign(decay)

    converted = _converted(settings, {"ema": slower})
    if isinstance(schedule, Mapping):
        is_new = name != present.get("schedule", {}).get("name")
        schedule = {**(_DEFAULT_COUNTS.get(name, {}) if is_new else {}), **schedule}
        ways = {**dict.fromkeys(_SCHEDULE_COUNTS, longer), "gamma": slower}
        converted["schedule"] = _converted(schedule, ways)
    if isinstance(workers := settings.get("workers"), Mapping):
        converted["workers"] = _converted(workers, {"max_lead": longer})
    return converted


def _refuse_whole_model_settings(settings: Mapping[str, Any]) -> None:
    if settings.get("accumulate") not in (None, 1):
        raise Invalid(
            "accumulate would combine different fragments into one update, not several rounds. "
            "Leave it out, and raise local_steps."
        )
    if settings.get("privacy"):
        raise Invalid(
            "privacy adds noise to the whole model in each update, and an update has only one of "
            "its fragments. Use one fragment."
        )
    clip = settings.get("clip")
    for key in ("norm", "each"):
        if isinstance(clip, Mapping) and clip.get(key) is not None:
            raise Invalid(
                f"clip.{key} bounds the norm of the whole model's difference, and an update has "
                "only one of its fragments. Use clip.value, or clip in the local steps."
            )


def _converted(options: Mapping[str, Any], ways: Mapping[str, Callable[[Any], Any]]) -> Document:
    converted = dict(options)
    for key, convert in ways.items():
        if (value := options.get(key)) is not None and not isinstance(value, bool):
            try:
                converted[key] = convert(np.asarray(value, np.float64)).tolist()
            except (TypeError, ValueError):
                continue  # The service says what is wrong with it.
    return converted
