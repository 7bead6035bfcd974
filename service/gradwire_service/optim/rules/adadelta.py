from math import sqrt
from typing import ClassVar, Literal

from pydantic import Field

from gradwire_service.optim.fields import Rate, SquareDecay
from gradwire_service.optim.kernels.maths import ratio
from gradwire_service.optim.rule import ElementwiseRule, Floats, Slot, StepInfo


class Adadelta(ElementwiseRule):
    """RMSProp with steps in the units of earlier steps.

        s = rho s + (1 - rho) g²
        d = g √(u + eps) / √(s + eps)
        u = rho u + (1 - rho) d²
        delta = -lr d

    Zeiler 2012, "ADADELTA: an adaptive learning rate method".
    """

    name: Literal["adadelta"] = "adadelta"
    lr: Rate = 1.0
    rho: SquareDecay = 0.9
    eps: float = Field(1e-6, ge=0, description="Added under both roots.")

    slots: ClassVar = Slot("square_avg"), Slot("acc_delta")

    def coefficients(self, at: StepInfo) -> Floats:
        return at.lr, self.rho, 1 - self.rho, self.eps

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        lr, rho, gain, eps = coefficients
        s, u = state
        s = rho * s + gain * g * g
        d = ratio(sqrt(u + eps), sqrt(s + eps)) * g
        return -lr * d, (s, rho * u + gain * d * d)
