from typing import Literal

from gradwire_service.optim.rule import ElementwiseRule, Floats


class Average(ElementwiseRule):
    """For untrained buffers such as BatchNorm's, whose "gradient" is the old value minus the new.

    delta = -g
    """

    name: Literal["average"] = "average"

    clipped = False

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        return -g, state
