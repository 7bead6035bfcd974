from typing import Literal

from gradwire.protocol.layout import Array
from gradwire_service.optim.aggregator import BatchAggregator
from gradwire_service.optim.aggregators import _columns


class Median(BatchAggregator):
    """Each parameter's middle gradient, or the mean of the middle two. All count equally.

    Yin et al. 2018, "Byzantine-robust distributed learning: towards optimal statistical rates".
    """

    name: Literal["median"] = "median"

    is_robust = True
    working_copies = 0
    is_columnwise = True

    def combine(self, gradients: Array, weights: Array) -> Array:
        return _columns.median(gradients)
