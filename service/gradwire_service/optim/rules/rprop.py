from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from gradwire_service.optim.fields import Rate
from gradwire_service.optim.kernels.maths import ZERO, clamp, larger, sign
from gradwire_service.optim.rule import ElementwiseRule, Floats, Slot, StepInfo

_StepSize = Annotated[float, Field(ge=0)]
_NEVER_ZERO = 1e-37  # Zero means "not yet set": a sparse row's first update can come at any t.


class Rprop(ElementwiseRule):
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
    slots: ClassVar = Slot("prev"), Slot("step_size")

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.step_sizes[0] > self.step_sizes[1]:
            raise ValueError("step_sizes must give the smallest size first")
        return self

    def coefficients(self, at: StepInfo) -> Floats:
        smallest, largest = self.step_sizes
        return at.lr, self.etas[0], self.etas[1], larger(smallest, _NEVER_ZERO), largest

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        lr, shrink, grow, smallest, largest = coefficients
        previous, size = state
        size, agreement = size if size else lr, g * previous
        if agreement > ZERO:
            size *= grow
        elif agreement < ZERO:
            size, g = size * shrink, ZERO
        size = clamp(size, smallest, largest)
        return -size * sign(g), (g, size)
