from math import sqrt
from typing import Literal

from pydantic import Field

from gradwire_service.optim.fields import Eps, EpsInside, MomentumFactor, Rate, SquareDecay
from gradwire_service.optim.kernels.maths import ZERO, larger, lerp, ratio
from gradwire_service.optim.rule import ElementwiseRule, Floats, Slot, StepInfo
from gradwire_service.optim.rules.adagrad import split_eps


class RMSprop(ElementwiseRule):
    """AdaGrad with a moving average, so that it does not stall.

        s = alpha s + (1 - alpha) g²
        b = momentum b + g / (√s + eps)
        delta = -lr b

    Tieleman and Hinton 2012, "Neural networks for machine learning", lecture 6.5.
    """

    name: Literal["rmsprop"] = "rmsprop"
    lr: Rate = 1e-2
    alpha: SquareDecay = 0.99
    eps: Eps = 1e-8
    eps_inside_sqrt: EpsInside = False
    momentum: MomentumFactor = 0.0
    centered: bool = Field(False, description="Take the square of the mean gradient from s.")

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (
            Slot("square_avg"),
            Slot("grad_avg", used=self.centered),
            Slot("momentum_buffer", used=self.momentum != 0),
        )

    def coefficients(self, at: StepInfo) -> Floats:
        inside, outside = split_eps(self.eps, self.eps_inside_sqrt)
        return at.lr, self.alpha, 1 - self.alpha, inside, outside, self.momentum, self.centered

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        lr, alpha, gain, inside, outside, momentum, centered = coefficients
        s, mean, b = state
        variance = s = alpha * s + gain * g * g
        if centered:
            mean = lerp(mean, g, gain)
            variance = larger(s - mean * mean, ZERO)  # Rounding can take it below zero.
        direction = ratio(g, sqrt(variance + inside) + outside)
        if momentum:
            direction = b = momentum * b + direction
        return -lr * direction, (s, mean, b)
