from math import sqrt
from typing import Literal

from pydantic import Field

from gradwire_service.optim.fields import Eps, EpsInside, InitialSquares, Rate
from gradwire_service.optim.kernels.maths import helper, ratio
from gradwire_service.optim.rule import ElementwiseRule, Floats, Slot, StepInfo


@helper
def split_eps(eps: float, inside_sqrt: bool) -> tuple[float, float]:
    """What to add inside the root, and outside it."""
    return (eps, 0.0) if inside_sqrt else (0.0, eps)


class Adagrad(ElementwiseRule):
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

    def coefficients(self, at: StepInfo) -> Floats:
        inside, outside = split_eps(self.eps, self.eps_inside_sqrt)
        return at.lr / (1 + (at.step - 1) * self.lr_decay), inside, outside

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        lr, inside, outside = coefficients
        s = state[0] + g * g
        return -lr * ratio(g, sqrt(s + inside) + outside), (s,)
