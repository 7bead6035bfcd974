"""Rules that use only the sign of a direction."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gradwire_service.optim.kernels.maths import ZERO, clamp, larger, lerp, sign
from gradwire_service.optim.rule import Beta, Decoupled, Floats, Rate, Rule, Slot, Tick, Update

_StepSize = Annotated[float, Field(ge=0)]
_NEVER_ZERO = 1e-37  # A size of zero stands for "not yet set", which a sparse row can be at any t.


class Lion(Rule):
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

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("exp_avg"),)

    def coefficients(self, at: Tick) -> Floats:
        return at.lr, 1 - self.betas[0], 1 - self.betas[1]

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        lr, gain1, gain2 = coefficients
        (m,) = state
        return -lr * sign(lerp(m, g, gain1)), (lerp(m, g, gain2),)


class Rprop(Rule):
    """A step size for each parameter, for full batches. lr is only the first size.

        while g keeps its sign: size *= etas[1], delta = -size sign(g)
        when the sign turns: size *= etas[0], delta = 0

    Riedmiller and Braun 1993, "A direct adaptive method for faster backpropagation learning: the
    RPROP algorithm".
    """

    name: Literal["rprop"] = "rprop"
    lr: Rate = 1e-2
    etas: tuple[Annotated[float, Field(gt=0, lt=1)], Annotated[float, Field(gt=1)]] = Field(
        (0.5, 1.2), description="How a size shrinks, and how it grows."
    )
    step_sizes: tuple[_StepSize, _StepSize] = Field(
        (1e-6, 50.0), description="The smallest size and the largest."
    )

    reads_only_signs = True

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.step_sizes[0] > self.step_sizes[1]:
            raise ValueError("step_sizes must give the smallest size first")
        return self

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("prev"), Slot("step_size")

    def coefficients(self, at: Tick) -> Floats:
        smallest, largest = self.step_sizes
        return at.lr, self.etas[0], self.etas[1], larger(smallest, _NEVER_ZERO), largest

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        lr, shrink, grow, smallest, largest = coefficients
        previous, size = state
        size, agreement = size if size else lr, g * previous
        if agreement > ZERO:
            size *= grow
        elif agreement < ZERO:
            size, g = size * shrink, ZERO
        size = clamp(size, smallest, largest)
        return -size * sign(g), (g, size)
