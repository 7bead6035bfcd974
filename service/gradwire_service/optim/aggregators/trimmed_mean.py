from typing import Literal

from pydantic import Field

from gradwire.protocol.layout import Array
from gradwire_service.optim.aggregator import BatchAggregator
from gradwire_service.optim.aggregators import _columns

_SLACK = 1e-9  # In floating point, 0.29 * 100 is just below 29.


class TrimmedMean(BatchAggregator):
    """Each parameter's mean gradient, without the largest and smallest. All count equally.

    Yin et al. 2018, "Byzantine-robust distributed learning: towards optimal statistical rates".
    """

    name: Literal["trimmed_mean"] = "trimmed_mean"
    fraction: float = Field(
        0.2, ge=0, lt=0.5, description="The share to leave out at each end, rounded down."
    )

    is_robust = True
    working_copies = 0
    is_columnwise = True

    def combine(self, gradients: Array, weights: Array) -> Array:
        count = len(gradients)
        cut = min(int(self.fraction * count + _SLACK), (count - 1) // 2)
        return _columns.trimmed_mean(gradients, cut)
