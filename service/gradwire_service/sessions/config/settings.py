"""What a caller can set on a session, and how a change merges in."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
)

from gradwire.protocol.errors import Invalid, quoted, suggestion
from gradwire_service.optim import RULES, SCHEDULES, AnyRule, AnySchedule, Options, Search
from gradwire_service.optim.aggregators import AGGREGATORS, AnyAggregator
from gradwire_service.sessions.config.bounds import BoundsSetting
from gradwire_service.sessions.config.fields import MOST_SHARDS
from gradwire_service.sessions.config.quantities import Count, Seconds
from gradwire_service.sessions.config.tags import Tags
from gradwire_service.sessions.config.wire import WireSetting
from gradwire_service.sessions.config.workers import Workers

Model = TypeVar("Model", bound=BaseModel)

OF_CREATION = ("id", "params", "shapes", "dtype")
"""What a creation gives besides the settings, and nothing changes afterwards."""


class Clip(Options):
    """Bounds on each gradient, and then on the combined one, applied in this order."""

    each: float | None = Field(None, gt=0, description="Each gradient's norm is scaled to this.")
    value: float | None = Field(None, gt=0, description="Each element is clamped to this size.")
    norm: float | None = Field(None, gt=0, description="The global norm is scaled down to this.")


class Privacy(Options):
    """Gaussian noise on the sum of the gradients, once `clip.each` has bounded them."""

    noise_multiplier: float = Field(
        ge=1e-12, le=1e12, description="The noise's deviation, as a multiple of `clip.each`."
    )
    delta: float = Field(ge=1e-100, lt=1, description="The delta that epsilon is reported for.")


class Stop(Options):
    """When a run is done. The first of these that is met ends it, at its best point."""

    gtol: float | None = Field(
        None, ge=0, description="No part of the gradient is larger, but for those held by a bound."
    )
    ftol: float | None = Field(
        None, ge=0, description="The loss changes by less than this times max(|loss|, 1)."
    )
    max_steps: Count | None = Field(None, description="Give up after this many evaluations.")


class Group(Options):
    """Tensors with options of their own. Any other key is an option of the optimizer."""

    model_config = ConfigDict(extra="allow")

    match: list[str] = Field(description="Exact names or fnmatch patterns.")
    name: str | None = Field(None, description="Another optimizer, with its own defaults.")
    average: bool = Field(False, description="For buffers: the delta is minus the gradient.")

    @field_validator("name")
    @classmethod
    def _in_any_case(cls, name: str | None) -> str | None:
        return name and name.lower()


class Settings(Options):
    optimizer: AnyRule = Field(default_factory=RULES["adam"])
    schedule: AnySchedule = Field(default_factory=SCHEDULES["constant"])
    groups: list[Group] = Field([], max_length=4096, description="The first match wins.")
    clip: Clip | None = None
    privacy: Privacy | None = None
    bounds: BoundsSetting = Field(None, description="[low, high] by name or fnmatch pattern.")
    stop: Stop | None = None
    accumulate: Count = Field(1, description="Update once per this many gradients or rounds.")
    reduce: AnyAggregator = Field(default_factory=AGGREGATORS["mean"])
    ema: float | None = Field(None, ge=0, lt=1, description="Decay of the average for view=eval.")
    workers: Workers | None = Field(None, description="Absent means one caller.")
    wire: WireSetting = Field(None, description="The lossy form of raw gradients and deltas.")
    shards: int = Field(1, ge=1, le=MOST_SHARDS, description="Slices to cut the parameters into.")
    ttl_seconds: Seconds | None = Field(None, gt=0, description="Idle time before deletion.")
    tags: Tags = Field(None, description="Your own words for the session. They change nothing.")

    @classmethod
    def advice_on(cls, unknown_key: str) -> str:
        keys = [*cls.model_fields, *OF_CREATION]
        return advice_on_option(unknown_key) or suggestion(unknown_key, keys)

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Settings":
        """Null means the default, and a schedule may have its own default for the rate."""
        settings = parse(Settings, given)
        lr = settings.schedule.default_lr
        if lr is None or "lr" in settings.optimizer.model_fields_set:
            return settings
        optimizer = settings.optimizer.model_copy(update={"lr": lr})
        return settings.model_copy(update={"optimizer": optimizer})

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """Objects merge, lists replace, and an object of another kind starts from its defaults."""
        merged = self.model_dump(mode="json")
        for key, change in changes.items():
            old = merged.get(key)
            is_free_form = key in ("bounds", "tags")
            if isinstance(old, dict) and key != "tags":
                change = unboxed(change)
                change = {"name": change} if isinstance(change, str) and "name" in old else change
            tag = "mode" if key == "workers" else "name"
            same_kind = is_free_form or _kind(change, tag) in ("", _kind(old, tag))
            if same_kind and isinstance(old, dict) and isinstance(change, dict):
                change = old | change
            merged[key] = changes[key] if key == "wire" else change  # A wire is replaced whole.
        new = Settings.read(merged)
        # If the caller never gave a rate, a new schedule brings its own default. A search's default
        # is far too large for any other schedule, so it goes when the search does.
        is_other = new.schedule.name != self.schedule.name
        is_unfit = is_other and (new.schedule.default_lr or isinstance(self.schedule, Search))
        if is_unfit and self._has_default_lr and not sets_lr(changes):
            optimizer = new.optimizer.model_dump(exclude={"lr"})
            return Settings.read(merged | {"optimizer": optimizer})
        return new

    @property
    def _has_default_lr(self) -> bool:
        of_rule = type(self.optimizer).model_fields["lr"].default
        return bool(self.optimizer.lr == (self.schedule.default_lr or of_rule))


def sets_lr(changes: Mapping[str, Any]) -> bool:
    options = unboxed(changes.get("optimizer"))
    return isinstance(options, dict) and "lr" in options


def _kind(options: Any, tag: str) -> str:
    kind = options.get(tag) if isinstance(options, dict) else ""
    return str(unboxed(kind) or "").lower()


def advice_on_option(key: str) -> str | None:
    """For an optimizer's option that was written beside the optimizer, not in it."""
    if key != "name" and any(key in rule.model_fields for rule in RULES.values()):
        return f'write it inside the optimizer, as in {{"optimizer":{{"{key}":...}}}}'
    return None


def unboxed(given: Any) -> Any:
    return given[0] if isinstance(given, list) and len(given) == 1 else given


def parse(model: type[Model], given: Any, within: str = "") -> Model:
    """Validate a caller's input, or say which field is wrong and why."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        causes = []
        for fault in error.errors(include_url=False)[:3]:
            path = [part for part in (within, *fault["loc"]) if part != ""]
            field = ".".join(str(part)[:80] for part in path)
            cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
            if fault["type"] == "extra_forbidden":
                advice = advice_on_option(field) or suggestion(field, model.model_fields)
                cause = f"unknown key: {advice}".rstrip(".")
            elif fault["type"] not in ("value_error", "missing"):
                cause += f", not {quoted(fault['input'])}"
            causes.append(f"{field}: {cause}" if field else cause)
        detail = "; ".join(causes)
        raise Invalid(detail if detail.endswith("?") else detail + ".") from None
