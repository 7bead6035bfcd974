"""The setting `workers`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from gradwire_service.optim import Options
from gradwire_service.sessions.config.quantities import IN_ANY_CASE, Count, Seconds

_OPTIONS_OF_MODE = {
    "sync": {"count", "quorum", "grace_seconds"},
    "population": {"count", "quorum", "grace_seconds"},
    "async": {"max_staleness", "staleness_scaling"},
    "ssp": {"count", "quorum", "max_lead", "max_staleness", "staleness_scaling"},
}


class Workers(Options):
    """How several callers share a session. Options of other modes are null."""

    mode: Annotated[Literal["sync", "async", "ssp", "population"], IN_ANY_CASE]
    count: Count | None = Field(
        None, description="How many workers there are (sync, ssp), or fill a round (population)."
    )
    quorum: Count | None = Field(
        None, description="The fewest to go on with: by default `count`, or in ssp 1."
    )
    grace_seconds: Seconds | None = Field(
        None, description="How long a round with a quorum waits for the rest (default 1)."
    )
    timeout_seconds: Seconds = Field(
        60, gt=0, description="How long a step waits, and a worker may be silent."
    )
    max_lead: Count | None = Field(
        None, description="A worker this many gradients ahead of the slowest waits (ssp)."
    )
    max_staleness: int | None = Field(
        None, ge=0, le=2**31, description="A gradient more updates old is not applied."
    )
    staleness_scaling: Literal["none", "inverse", "inverse_sqrt"] | None = Field(
        None, description="Scales a gradient by 1, 1 / (1 + staleness) or the root of that."
    )

    @field_validator("staleness_scaling", mode="before")
    @classmethod
    def _take_a_flag(cls, given: Any) -> Any:
        return ("inverse" if given else "none") if isinstance(given, bool) else given

    @model_validator(mode="after")
    def _fit_the_mode(self) -> Self:
        own = _OPTIONS_OF_MODE[self.mode]
        for option in sorted(set.union(*_OPTIONS_OF_MODE.values())):
            if option not in own and getattr(self, option) is not None:
                raise ValueError(f"{option} has no meaning in {self.mode} mode; leave it out")
            if option in own & {"count", "max_lead"} and getattr(self, option) is None:
                raise ValueError(f"{self.mode} mode needs {option}")
        if self.quorum and self.count and self.quorum > self.count:
            raise ValueError(f"quorum {self.quorum} is more than count {self.count}")
        return self

    @property
    def fewest(self) -> int:
        return self.quorum or (self.count if self.mode != "ssp" else None) or 1

    @property
    def grace(self) -> float:
        return 1.0 if self.grace_seconds is None else self.grace_seconds

    def with_defaults(self) -> "Workers":
        """As shown to callers. The stored quorum stays null, so that it follows a new count."""
        defaults = {
            "quorum": self.fewest,
            "grace_seconds": self.grace,
            "staleness_scaling": self.staleness_scaling or "none",
        }
        own = _OPTIONS_OF_MODE[self.mode]
        return self.model_copy(update={k: v for k, v in defaults.items() if k in own})
