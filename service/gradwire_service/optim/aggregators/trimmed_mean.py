from typing import Literal

from pydantic import Field

from gradwire.protocol.layout import Array
from gradwire_service.optim.aggregator import BatchAggregator


class TrimmedMean(BatchAggregator):
    """Each parameter's mean gradient, without the largest and smallest. All count equally.

    Yin et al. 2018, "Byzantine-robust distributed learning: towards optimal statistical rates".
    """

    name: Literal["trimmed_mean"] = "trimmed_mean"
    fraction: float = Field(
        0.2, ge=0, lt=0.5, description="The share to leave out at each end, rounded down."
    )

    working_copies = 0  # It sorts in place.

    def combine(self, gradients: Array, weights: Array) -> Array:
        cut = int(self.fraction * len(gradients))
        gradients.sort(axis=0)
        mean: Array = gradients[cut : len(gradients) - cut].mean(axis=0, dtype=float)
        return mean
