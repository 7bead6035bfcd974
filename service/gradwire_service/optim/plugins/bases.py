"""The base classes that are for plug-ins alone. They assume less of their authors than ours do."""

import math
from abc import abstractmethod
from contextlib import suppress
from typing import ClassVar

import numpy as np

from gradwire.protocol.errors import PluginFailed, quoted
from gradwire_service.optim import schedule
from gradwire_service.optim.plugins.source import uses_argument
from gradwire_service.optim.rule import ElementwiseRule, Slot


class KernelRule(ElementwiseRule):
    """A rule that treats each parameter alone: write `slots`, `coefficients` and `update`."""

    slots: ClassVar[tuple[Slot, ...]] = ()

    @property
    def needs_params(self) -> bool:
        has_points = any(slot.is_point for slot in self.slots)
        return super().needs_params or has_points or uses_argument(self.update, 2)


class Schedule(schedule.Schedule):
    """A schedule that is one method, `multiplier`."""

    @abstractmethod
    def multiplier(self, k: int) -> float:
        """What the rate is multiplied by after k updates. The first update has k = 0."""

    def shown_rate(self, lr: float, updates: int, progress: schedule.Progress) -> float | None:
        """It may fail just past its last step, and the session must still be read and saved."""
        with suppress(Exception):
            return self.rate(lr, updates, progress)
        return None

    def _curve(self, lr: float, k: int, progress: schedule.Progress) -> float:
        value = np.asarray(given := self.multiplier(k))
        if value.shape or value.dtype.kind not in "fiub" or not 0 <= value < math.inf:
            raise PluginFailed(
                f"{type(self).__name__}.multiplier({k}) in the plug-in {self.name} gave "
                f"{quoted(given)}. It must give a finite number that is not negative."
            )
        return float(value)
