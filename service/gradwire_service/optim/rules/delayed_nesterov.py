from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from gradwire_service.optim.fields import MomentumFactor, Rate
from gradwire_service.optim.kernels.maths import ZERO
from gradwire_service.optim.rule import ElementwiseRule, Floats, Slot, StepInfo


class DelayedNesterov(ElementwiseRule):
    """Nesterov momentum for async local rounds. The momentum moves once in N updates of a tensor.

        b += g / N
        at every N-th update, m = momentum m + b, b = 0 and s = 1 - c N + c; at the others, s = c
        delta = -lr (g / N + s momentum m)

    Liu et al. 2024, "Asynchronous local-SGD training for language modeling", Algorithm 3.
    """

    name: Literal["delayed_nesterov"] = "delayed_nesterov"
    lr: Rate = 0.7
    momentum: MomentumFactor = 0.9
    period: int = Field(4, ge=1, le=2**31, description="N: usually the number of workers.")
    momentum_share: float = Field(
        0.0, ge=0, le=1, description="c: the share of the momentum in other updates, up to 1 / N."
    )

    slots: ClassVar = (Slot("momentum_buffer"), Slot("gradient_buffer"))

    @model_validator(mode="after")
    def _check_share(self) -> Self:
        if self.momentum_share > 1 / self.period:
            raise ValueError(f"momentum_share can be at most 1 / period, which is 1/{self.period}")
        return self

    def coefficients(self, at: StepInfo) -> Floats:
        ends_period = at.step % int(self.period) == 0
        share = 1 - self.momentum_share * (self.period - 1) if ends_period else self.momentum_share
        return at.lr, 1 / self.period, self.momentum, share * self.momentum, ends_period

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        lr, of_g, momentum, of_m, ends_period = coefficients
        m, buffered = state[0], state[1] + of_g * g
        if ends_period:
            m, buffered = momentum * m + buffered, ZERO
        return -lr * (of_g * g + of_m * m), (m, buffered)
