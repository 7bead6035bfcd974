"""AdaGrad, and the two rules that made it forget."""

from math import sqrt
from typing import Annotated, Literal

from pydantic import Field

from gradwire_service.optim.kernels.maths import ZERO, helper, larger, lerp, ratio
from gradwire_service.optim.rule import (
    Eps,
    Floats,
    InitialSquares,
    MomentumFactor,
    Rate,
    Rule,
    Slot,
    Tick,
    Update,
)

EpsInside = Annotated[bool, Field(description="Divide by √(s + eps), as textbooks do.")]
SquareDecay = Annotated[float, Field(ge=0, le=1, description="Decay of the average of squares.")]


@helper
def _inside_and_outside(eps: float, inside_sqrt: bool) -> tuple[float, float]:
    return (eps, 0.0) if inside_sqrt else (0.0, eps)


class Adagrad(Rule):
    """Each parameter slows as its squared gradients add up.

        s += g²
        delta = -lr / (1 + (t - 1) lr_decay) g / (√s + eps)

    Duchi et al. 2011, "Adaptive subgradient methods for online learning and stochastic
    optimization".
    """

    name: Literal["adagrad"] = "adagrad"
    lr: Rate = 1e-2
    lr_decay: float = Field(0.0, ge=0, description="How fast the rate falls with each step.")
    initial_accumulator_value: InitialSquares = 0.0
    eps: Eps = 1e-10
    eps_inside_sqrt: EpsInside = False

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("sum", fill=self.initial_accumulator_value),)

    def coefficients(self, at: Tick) -> Floats:
        inside, outside = _inside_and_outside(self.eps, self.eps_inside_sqrt)
        return at.lr / (1 + (at.step - 1) * self.lr_decay), inside, outside

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        lr, inside, outside = coefficients
        s = state[0] + g * g
        return -lr * ratio(g, sqrt(s + inside) + outside), (s,)


class RMSprop(Rule):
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

    def coefficients(self, at: Tick) -> Floats:
        inside, outside = _inside_and_outside(self.eps, self.eps_inside_sqrt)
        return at.lr, self.alpha, 1 - self.alpha, inside, outside, self.momentum, self.centered

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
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


class Adadelta(Rule):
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

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("square_avg"), Slot("acc_delta")

    def coefficients(self, at: Tick) -> Floats:
        return at.lr, self.rho, 1 - self.rho, self.eps

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        lr, rho, gain, eps = coefficients
        s, u = state
        s = rho * s + gain * g * g
        d = ratio(sqrt(u + eps), sqrt(s + eps)) * g
        return -lr * d, (s, rho * u + gain * d * d)
