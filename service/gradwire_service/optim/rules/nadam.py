from math import sqrt
from typing import Literal

from pydantic import Field

from gradwire_service.optim.fields import Rate
from gradwire_service.optim.kernels.maths import helper, power, ratio
from gradwire_service.optim.rule import Floats, Slot, StepInfo
from gradwire_service.optim.rules.adam import Moments, corrections, decays, moments


@helper
def _warmed_momentum(beta: float, momentum_decay: float, step: int) -> float:
    return beta * (1 - 0.5 * power(0.96, step * momentum_decay))


class NAdam(Moments):
    """Adam with Nesterov's look-ahead.

        μₜ = β₁ (1 - 0.96 ^ (t momentum_decay) / 2), and Pₜ is their product so far
        delta = -lr ((1 - μₜ) g / (1 - Pₜ) + μₜ₊₁ m / (1 - Pₜ₊₁)) / (√v̂ + eps)

    Dozat 2016, "Incorporating Nesterov momentum into Adam".
    """

    name: Literal["nadam"] = "nadam"
    lr: Rate = 2e-3
    momentum_decay: float = Field(4e-3, ge=0, description="How fast μ rises to β₁.")

    scalars = (Slot("mu_product", fill=1.0),)

    def advance(self, at: StepInfo) -> Floats:
        return (at.scalars[0] * _warmed_momentum(self.betas[0], self.momentum_decay, at.step),)

    def coefficients(self, at: StepInfo) -> Floats:
        mu = _warmed_momentum(self.betas[0], self.momentum_decay, at.step)
        mu_next = _warmed_momentum(self.betas[0], self.momentum_decay, at.step + 1)
        product, second = at.scalars[0] * mu, corrections(self.betas, at.step)[1]
        of_g = at.lr * second * (1 - mu) / (1 - product)
        of_m = at.lr * second * mu_next / (1 - product * mu_next)
        return *decays(self.betas), of_g, of_m, self.eps * second

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        of_g, of_m, eps = coefficients[3:]
        m, v = moments(coefficients, g, state)
        return -ratio(of_g * g + of_m * m, sqrt(v) + eps), (m, v)
