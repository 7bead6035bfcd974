"""What stands in for a rule where a tensor is not trained."""

from typing import Literal

from gradwire_service.optim.rule import Floats, Rule, Update


class Average(Rule):
    """For buffers such as BatchNorm's, whose "gradient" is the old value less the new.

    delta = -g
    """

    name: Literal["average"] = "average"

    clipped = False

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        return -g, state
