"""FedAdam, and what FedYogi and FedAdagrad share with it."""

from math import sqrt
from typing import Annotated, Literal

from pydantic import Field

from gradwire_service.optim.fields import Betas, Rate
from gradwire_service.optim.kernels.maths import ratio
from gradwire_service.optim.rule import Floats, Slot, StepInfo
from gradwire_service.optim.rules.adam import Moments, decays, moments

# The upper bound keeps its square finite in float32.
Tau = Annotated[
    float, Field(ge=0, le=1e15, description="The paper's τ: added to √v, and v starts at τ².")
]


class Federated(Moments):
    """Moments with no bias correction, where g is a round's first parameters minus its last.

    Starting v above zero keeps the first steps short.
    """

    lr: Rate = 1e-2
    betas: Betas = (0.9, 0.99)
    eps: Tau = 1e-3

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("exp_avg"), Slot("exp_avg_sq", fill=self.eps * self.eps)

    def coefficients(self, at: StepInfo) -> Floats:
        return *decays(self.betas), at.lr, self.eps


class FedAdam(Federated):
    """Adam for the outer step of local training rounds, with no bias correction.

        m = β₁ m + (1 - β₁) g
        v = β₂ v + (1 - β₂) g², from v = eps²
        delta = -lr m / (√v + eps)

    Reddi et al. 2021, "Adaptive federated optimization", Algorithm 2.
    """

    name: Literal["fedadam"] = "fedadam"

    family = "adam"

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        lr, eps = coefficients[3:]
        m, v = moments(coefficients, g, state)
        return -lr * ratio(m, sqrt(v) + eps), (m, v)
