from typing import Literal

from gradwire_service.optim.aggregator import RunningAggregator


class Mean(RunningAggregator):
    """The weighted mean. With batch sizes for weights, it is the gradient of the whole batch."""

    name: Literal["mean"] = "mean"

    def divisor(self, total_weight: float) -> float:
        return total_weight
