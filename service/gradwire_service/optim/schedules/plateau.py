import math
from typing import Literal, Self

from msgspec.structs import replace
from pydantic import Field, model_validator

from gradwire_service.optim.schedule import (
    MAX_STEPS,
    MetricName,
    MinRate,
    Progress,
    Schedule,
    Steps,
    floor_of,
    mean_with,
)


class Plateau(Schedule):
    """Cuts the rate when a metric stalls, as torch's ReduceLROnPlateau does.

    rate = max(rate factor, min_lr) after more than `patience` reports with no improvement
    """

    name: Literal["plateau"] = "plateau"
    metric: MetricName | None = Field(
        None, description="The name of the metric to watch. By default, the one with no name."
    )
    mode: Literal["min", "max"] = Field("min", description="Which way is better.")
    factor_: float = Field(0.1, gt=0, lt=1, alias="factor", description="The size of a cut.")
    patience: int = Field(10, ge=0, le=MAX_STEPS, description="Stalled reports to sit out.")
    threshold: float = Field(1e-4, ge=0, description="The least that counts as improving.")
    threshold_mode: Literal["rel", "abs"] = Field(
        "rel", description="Whether the threshold is a share of abs(best)."
    )
    cooldown: int = Field(0, ge=0, le=MAX_STEPS, description="Reports to ignore after a cut.")
    min_lr: MinRate = 0.0
    eps: float = Field(1e-8, ge=0, description="A cut no larger than this is not made.")
    every: Steps | None = Field(
        None, description="Watch the mean loss of each so many updates, instead of /metric."
    )

    on_new_lr = "Earlier cuts and the best metric are forgotten; the rate is the new one."

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.metric and self.every:
            raise ValueError("give metric or every, since every watches the steps' loss instead")
        return self

    def carried_over(self, old: Schedule, progress: Progress, has_new_lr: bool) -> Progress:
        progress = super().carried_over(old, progress, has_new_lr)
        watched = self.metric, self.mode, self.every
        if isinstance(old, Plateau) and (old.metric, old.mode, old.every) == watched:
            return progress
        return Progress(scale=progress.scale)

    def needs_loss(self, progress: Progress) -> bool:
        return self.every is not None

    def after_metric(self, progress: Progress, value: float, lr: float) -> Progress:
        return progress if self.every else self._observe(progress, value, lr)

    def after_update(self, progress: Progress, loss: float | None, lr: float) -> Progress:
        if self.every is None:
            return progress
        mean = mean_with(progress.mean, loss, self.every)
        if progress.count + 1 < self.every:
            return replace(progress, count=progress.count + 1, mean=mean)
        return self._observe(replace(progress, count=0, mean=0.0), mean, lr)

    def _observe(self, progress: Progress, value: float | None, lr: float) -> Progress:
        if value is not None and math.isfinite(value) and self._improves(value, progress.best):
            progress = replace(progress, best=value, stalls=0)
        else:
            progress = replace(progress, stalls=progress.stalls + 1)
        if progress.cooldown:
            return replace(progress, cooldown=progress.cooldown - 1, stalls=0)
        if progress.stalls <= self.patience:
            return progress
        cut = max(progress.scale * self.factor_, floor_of(self.min_lr, lr))
        scale = cut if (progress.scale - cut) * lr > self.eps else progress.scale
        return replace(progress, scale=scale, cooldown=self.cooldown, stalls=0)

    def _improves(self, value: float, best: float | None) -> bool:
        if best is None:
            return True
        margin = self.threshold * (abs(best) if self.threshold_mode == "rel" else 1)
        return value < best - margin if self.mode == "min" else value > best + margin

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        return progress.scale
