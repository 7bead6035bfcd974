"""What a schedule is: a pure function of the number of updates and of its own `Progress`."""

import math
import sys
import unicodedata
from typing import Annotated, ClassVar

import msgspec
from pydantic import AfterValidator, Field

from gradwire_service.optim.options import Named

MAX_STEPS = 2**53


def _one_line(name: str) -> str:
    """Composed, so that a name is the same whichever system typed its accents."""
    if not name.strip() or any(unicodedata.category(each) in ("Cc", "Cs") for each in name):
        raise ValueError("a name must not be blank, or hold control characters")
    return unicodedata.normalize("NFC", name)


MetricName = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(_one_line)]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]
MinRate = Annotated[float, Field(ge=0, description="The lowest rate. One above lr counts as lr.")]


class Progress(msgspec.Struct, frozen=True):
    """What a schedule or a search remembers. Every value is finite or None."""

    scale: float = 1.0  # The cuts so far, as a multiple of lr.
    best: float | None = None  # The best metric, or the best probe's loss.
    count: int = 0  # Updates so far in this window of losses, or in this probe.
    mean: float | None = 0.0  # Their share of the mean loss; None once one was not finite.
    stalls: int = 0
    cooldown: int = 0
    probes: int = 0
    first_loss: float | None = None
    best_scale: float | None = None
    settled: bool = False


class Schedule(Named):
    """How the rate changes. k counts finished updates, so the first update has k = 0."""

    warmup_steps: int = Field(
        0, ge=0, le=MAX_STEPS, description="Multiplies the first w rates by (k + 1) / w."
    )

    on_new_lr: ClassVar[str] = "The curve is scaled to the new rate, and k goes on."

    @property
    def default_lr(self) -> float | None:
        """The rate to use if the caller gives none, in place of the rule's default."""
        return None

    def carried_over(self, old: "Schedule", progress: Progress, has_new_lr: bool) -> Progress:
        """What still holds of the progress that was made under `old`."""
        return progress if old.name == self.name and not has_new_lr else Progress()

    def factor(self, lr: float, updates: int, progress: Progress) -> float:
        """What every group's rate is multiplied by, where `lr` is the optimizer's own."""
        return finite(self._curve(lr, updates, progress) * self._warmup(updates))

    def rate(self, lr: float, updates: int, progress: Progress) -> float:
        return finite(lr * self.factor(lr, updates, progress))

    def shown_rate(self, lr: float, updates: int, progress: Progress) -> float | None:
        """None if there is no such rate."""
        return self.rate(lr, updates, progress)

    def watches(self, name: str | None) -> bool:
        """Whether reports of this metric go to `after_metric`. An option `metric` can name one."""
        return bool(name == getattr(self, "metric", None))

    def after_metric(self, progress: Progress, value: float, lr: float) -> Progress:
        return progress

    def after_update(self, progress: Progress, loss: float | None, lr: float) -> Progress:
        return progress

    def needs_loss(self, progress: Progress) -> bool:
        return False

    def _curve(self, lr: float, k: int, progress: Progress) -> float:
        return 1.0

    def _warmup(self, k: int) -> float:
        return (k + 1) / self.warmup_steps if k < self.warmup_steps else 1.0


def finite(value: float) -> float:
    return max(-sys.float_info.max, min(value, sys.float_info.max))


def mean_with(mean: float | None, loss: float | None, count: int) -> float | None:
    """Add one of `count` losses to their mean. It is None once any of them was not finite."""
    if mean is None or loss is None or not math.isfinite(loss):
        return None
    return finite(mean + loss / count)


def floor_of(min_lr: float, lr: float) -> float:
    """`min_lr` as a multiple of `lr`."""
    return min(min_lr / lr, 1.0) if lr else 0.0
