"""Schedules that watch the loss or a metric."""

import math
from typing import Literal

from msgspec.structs import replace
from pydantic import Field

from gradwire_service.optim.schedule import (
    MAX_STEPS,
    MinRate,
    Progress,
    Schedule,
    Steps,
    finite,
    floor_of,
)

_DIVERGED = 3.0  # A rise by this much of the first loss's size: to four times a positive one.
_LEARNED = 0.25  # A fall by less than this much of it may be a dead network's bias settling.


def _with_share(mean: float | None, loss: float | None, count: int) -> float | None:
    if mean is None or loss is None or not math.isfinite(loss):
        return None
    return finite(mean + loss / count)


class Plateau(Schedule):
    """Cuts the rate when a metric stalls, as torch's ReduceLROnPlateau does.

    rate = max(rate factor, min_lr) after more than `patience` reports with no improvement
    """

    name: Literal["plateau"] = "plateau"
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

    def carried_over(self, old: Schedule, progress: Progress, has_new_lr: bool) -> Progress:
        progress = super().carried_over(old, progress, has_new_lr)
        if isinstance(old, Plateau) and old.mode == self.mode and old.every == self.every:
            return progress
        return Progress(scale=progress.scale)

    def needs_loss(self, progress: Progress) -> bool:
        return self.every is not None

    def after_metric(self, progress: Progress, value: float, lr: float) -> Progress:
        return progress if self.every else self._observe(progress, value, lr)

    def after_update(
        self, progress: Progress, loss: float | None, diverged: bool, lr: float
    ) -> tuple[Progress, bool]:
        if self.every is None:
            return progress, False
        mean = _with_share(progress.mean, loss, self.every)
        if progress.count + 1 < self.every:
            return replace(progress, count=progress.count + 1, mean=mean), False
        return self._observe(replace(progress, count=0, mean=0.0), mean, lr), False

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


class Hunt(Schedule):
    """Finds a rate by probing from a large one down. Each step carries its `loss`.

        rate = lr / divisor ^ n in probe n, and afterwards the best probe's

    A probe diverges when its loss passes four times the first, or loss or gradient is not finite.
    After each probe, parameters and state return to the start. The hunt ends at the first probe
    whose last quarter is no better than the best one's, provided that the best had cut the first
    loss by a quarter: two dead networks say nothing about smaller rates.

    Unless it is given, `lr` is 10.
    """

    name: Literal["hunt"] = "hunt"
    divisor: float = Field(3.0, gt=1, description="What the rate is divided by after a probe.")
    probe_steps: Steps = Field(100, description="Steps in a probe that does not diverge.")
    max_probes: int = Field(16, ge=1, le=1000, description="The hunt ends after this many.")

    on_new_lr = "The hunt starts again, from the new rate."

    @property
    def default_lr(self) -> float:
        return 10.0

    def carried_over(self, old: Schedule, progress: Progress, has_new_lr: bool) -> Progress:
        if not isinstance(old, Hunt):
            return Progress()
        if has_new_lr:  # A hunt that is under way keeps the point that its probes return to.
            return Progress(first_loss=None if progress.settled else progress.first_loss)
        same_probes = old.probe_steps == self.probe_steps
        return progress if same_probes else replace(progress, count=0, mean=0.0)

    def needs_loss(self, progress: Progress) -> bool:
        return self.probing(progress)

    def probing(self, progress: Progress) -> bool:
        return not progress.settled

    def after_update(
        self, progress: Progress, loss: float | None, diverged: bool, lr: float
    ) -> tuple[Progress, bool]:
        if progress.settled:
            return progress, False
        if diverged or loss is None or not math.isfinite(loss):
            return self._after_probe(progress, None), True
        first = loss if progress.first_loss is None else progress.first_loss
        progress = replace(progress, first_loss=first, count=progress.count + 1)
        if loss > first + _DIVERGED * abs(first):
            return self._after_probe(progress, None), True
        quarter = math.ceil(self.probe_steps / 4)
        if progress.count > self.probe_steps - quarter:
            progress = replace(progress, mean=_with_share(progress.mean, loss, quarter))
        if progress.count < self.probe_steps:
            return progress, False
        return self._after_probe(progress, progress.mean), True

    def _after_probe(self, progress: Progress, score: float | None) -> Progress:
        best, first = progress.best, progress.first_loss or 0.0
        done = progress.probes + 1 >= self.max_probes
        if score is not None and (best is None or score < best):
            progress = replace(progress, best=score, best_scale=progress.scale)
        elif score is not None and best is not None:
            done |= best < first - _LEARNED * abs(first)
        scale = (done and progress.best_scale) or progress.scale / self.divisor
        probes = progress.probes + 1
        return replace(progress, scale=scale, count=0, mean=0.0, probes=probes, settled=done)

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        return progress.scale
