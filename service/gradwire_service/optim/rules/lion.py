from typing import ClassVar, Literal

from pydantic import Field

from gradwire_service.optim.fields import Beta, Decoupled, Rate
from gradwire_service.optim.kernels.maths import lerp, sign
from gradwire_service.optim.rule import ElementwiseRule, Floats, Slot, StepInfo


class Lion(ElementwiseRule):
    """Steps of one size, along the sign of the momentum.

        delta = -lr sign(β₁ m + (1 - β₁) g)
        m = β₂ m + (1 - β₂) g

    Chen et al. 2023, "Symbolic discovery of optimization algorithms".
    """

    name: Literal["lion"] = "lion"
    lr: Rate = 1e-4
    decoupled_weight_decay: Decoupled = True
    betas: tuple[Beta, Beta] = Field(
        (0.9, 0.99), description="The momentum's share of the direction, and its decay."
    )

    slots: ClassVar = (Slot("exp_avg"),)

    def coefficients(self, at: StepInfo) -> Floats:
        return at.lr, 1 - self.betas[0], 1 - self.betas[1]

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        lr, gain1, gain2 = coefficients
        (m,) = state
        return -lr * sign(lerp(m, g, gain1)), (lerp(m, g, gain2),)
