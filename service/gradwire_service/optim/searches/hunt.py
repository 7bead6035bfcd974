import math
from typing import ClassVar, Literal

from msgspec.structs import replace
from pydantic import Field

from gradwire_service.optim.schedule import Progress, Schedule, Steps, mean_with
from gradwire_service.optim.search import Search, Trial, Verdict

_DIVERGED = 3.0  # A rise by this much of the first loss's size: to four times a positive one.
_LEARNED = 0.25  # A fall by less than this much of it may be a dead network's bias settling.


class Hunt(Schedule, Search):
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
    reads_gradient: ClassVar = False
    restart_reason: ClassVar = "The hunt's probe is over, and the parameters are back at the start."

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
        return self.is_active(progress)

    def is_active(self, progress: Progress) -> bool:
        return not progress.settled

    def judge(self, progress: Progress, trial: Trial) -> Verdict:
        if (loss := trial.loss) is None or trial.gradient is None:
            return self._end_probe(progress, None)
        first = loss if progress.first_loss is None else progress.first_loss
        progress = replace(progress, first_loss=first, count=progress.count + 1)
        if loss > first + _DIVERGED * abs(first):
            return self._end_probe(progress, None)
        quarter = math.ceil(self.probe_steps / 4)
        if progress.count > self.probe_steps - quarter:
            progress = replace(progress, mean=mean_with(progress.mean, loss, quarter))
        if progress.count < self.probe_steps:
            return Verdict(progress)
        return self._end_probe(progress, progress.mean)

    def _end_probe(self, progress: Progress, score: float | None) -> Verdict:
        best, first = progress.best, progress.first_loss or 0.0
        done = progress.probes + 1 >= self.max_probes
        if score is not None and (best is None or score < best):
            progress = replace(progress, best=score, best_scale=progress.scale)
        elif score is not None and best is not None:
            done |= best < first - _LEARNED * abs(first)
        scale = (done and progress.best_scale) or progress.scale / self.divisor
        probes = progress.probes + 1
        progress = replace(progress, scale=scale, count=0, mean=0.0, probes=probes, settled=done)
        return Verdict(progress, restart=True)

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        return progress.scale
