"""Schedules with no end."""

import bisect
import itertools
import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gradwire_service.optim.schedule import MAX_STEPS, Progress, Schedule, Steps, finite

NonNegative = Annotated[float, Field(ge=0)]


class Constant(Schedule):
    """The rate stays as it is set.

    rate = lr
    """

    name: Literal["constant"] = "constant"

    on_new_lr = "The new rate is used from the next update."


class Power(Schedule):
    """Falls quickly at first, then ever more slowly.

        rate = lr / (1 + k / steps) ^ power

    Xu 2011, "Towards optimal one pass large scale learning with averaged stochastic gradient
    descent".
    """

    name: Literal["power"] = "power"
    steps: float = Field(gt=0, description="Updates until the rate has halved, at power 1.")
    power: float = Field(1.0, ge=0, description="The exponent.")

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        return math.pow(1 + k / self.steps, -self.power)


class Exponential(Schedule):
    """Changes by the same factor every so many updates.

    rate = lr factor ^ (k / steps)
    """

    name: Literal["exponential"] = "exponential"
    steps: float = Field(gt=0, description="Updates for each multiplication by the factor.")
    factor_: float = Field(0.1, gt=0, alias="factor", description="Below 1, the rate falls.")
    staircase: bool = Field(False, description="Round k / steps down.")

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        try:
            return math.pow(self.factor_, k // self.steps if self.staircase else k / self.steps)
        except OverflowError:
            return math.inf


class Piecewise(Schedule):
    """Given rates between given boundaries.

        rate = values[i], where i is how many boundaries are ≤ k

    A group with its own lr is scaled by rate / lr, and lr is by default the first value.
    """

    name: Literal["piecewise"] = "piecewise"
    boundaries: tuple[Annotated[float, Field(ge=0, le=MAX_STEPS)], ...] = Field(
        max_length=10_000, description="Where the rate changes, in rising order."
    )
    values: tuple[NonNegative, ...] = Field(
        max_length=10_001, description="Rates, not factors; one more than the boundaries."
    )
    steps_per_epoch: Steps | None = Field(None, description="Makes the boundaries count epochs.")

    on_new_lr = "No change, as `values` are rates. A group with its own lr gets value / lr of it."

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        if len(self.values) != len(self.boundaries) + 1:
            needed = len(self.boundaries) + 1
            raise ValueError(f"values needs {needed} rates, one more than there are boundaries")
        if any(later <= earlier for earlier, later in itertools.pairwise(self.boundaries)):
            raise ValueError("boundaries must be in rising order, without repeats")
        return self

    @property
    def default_lr(self) -> float | None:
        return self.values[0] or None

    def rate(self, lr: float, updates: int, progress: Progress) -> float:
        return self._value(updates) * self._warmup(updates)

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        return finite(self._value(k) / lr) if lr else 1.0

    def _value(self, k: int) -> float:
        return self.values[bisect.bisect_right(self.boundaries, k / (self.steps_per_epoch or 1))]
