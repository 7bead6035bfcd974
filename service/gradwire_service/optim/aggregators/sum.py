from typing import Literal

from gradwire_service.optim.aggregator import RunningAggregator


class Sum(RunningAggregator):
    """The weighted sum."""

    name: Literal["sum"] = "sum"

    def divisor(self, total_weight: float) -> float:
        return 1.0
