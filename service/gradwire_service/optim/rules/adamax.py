from typing import ClassVar, Literal

from gradwire_service.optim.fields import Rate
from gradwire_service.optim.kernels.maths import larger, lerp, power, ratio
from gradwire_service.optim.rule import Floats, Slot, StepInfo
from gradwire_service.optim.rules.adam import Moments


class Adamax(Moments):
    """Adam with the largest recent gradient in place of √v.

        u = max(β₂ u, |g| + eps)
        delta = -lr m̂ / u

    Kingma and Ba 2015, "Adam: a method for stochastic optimization", section 7.
    """

    name: Literal["adamax"] = "adamax"
    lr: Rate = 2e-3

    slots: ClassVar = Slot("exp_avg"), Slot("exp_inf")

    def coefficients(self, at: StepInfo) -> Floats:
        beta1, beta2 = self.betas
        return 1 - beta1, beta2, at.lr / (1 - power(beta1, at.step)), self.eps

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        gain, beta2, step_size, eps = coefficients
        m, u = lerp(state[0], g, gain), larger(beta2 * state[1], abs(g) + eps)
        return -step_size * ratio(m, u), (m, u)
