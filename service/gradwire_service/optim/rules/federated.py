"""The outer optimizers of federated learning. g is where a round started less where it ended."""

from math import sqrt
from typing import Annotated, Literal

from pydantic import Field

from gradwire_service.optim.kernels.maths import lerp, ratio, sign
from gradwire_service.optim.rule import Beta, Betas, Floats, Rate, Slot, Tick, Update
from gradwire_service.optim.rules.adam import Moments, decays, moments

# The upper bound keeps its square finite in float32.
Tau = Annotated[
    float, Field(ge=0, le=1e15, description="The paper's τ: added to √v, and v starts at τ².")
]


class _Federated(Moments):
    """Moments with no bias correction. Starting v above zero keeps the first steps short."""

    lr: Rate = 1e-2
    betas: Betas = (0.9, 0.99)
    eps: Tau = 1e-3

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("exp_avg"), Slot("exp_avg_sq", fill=self.eps * self.eps)

    def coefficients(self, at: Tick) -> Floats:
        return *decays(self.betas), at.lr, self.eps


class FedAdam(_Federated):
    """Adam for the outer step of local training rounds, with no bias correction.

        m = β₁ m + (1 - β₁) g
        v = β₂ v + (1 - β₂) g², from v = eps²
        delta = -lr m / (√v + eps)

    Reddi et al. 2021, "Adaptive federated optimization", Algorithm 2.
    """

    name: Literal["fedadam"] = "fedadam"

    @property
    def family(self) -> str:
        return "adam"

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        lr, eps = coefficients[3:]
        m, v = moments(coefficients, g, state)
        return -lr * ratio(m, sqrt(v) + eps), (m, v)


class FedYogi(_Federated):
    """Yogi for the outer step of local training rounds, with no bias correction.

        m = β₁ m + (1 - β₁) g
        v -= (1 - β₂) sign(v - g²) g², from v = eps²
        delta = -lr m / (√v + eps)

    Reddi et al. 2021, "Adaptive federated optimization", Algorithm 2.
    """

    name: Literal["fedyogi"] = "fedyogi"

    @property
    def family(self) -> str:
        return "yogi"

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        gain1, _, gain2, lr, eps = coefficients
        m, v = state
        m, v = lerp(m, g, gain1), v - gain2 * sign(v - g * g) * (g * g)
        return -lr * ratio(m, sqrt(v) + eps), (m, v)


class FedAdagrad(_Federated):
    """AdaGrad for the outer step of local training rounds, with momentum if β₁ is set.

        m = β₁ m + (1 - β₁) g
        v += g², from v = eps²
        delta = -lr m / (√v + eps)

    Reddi et al. 2021, "Adaptive federated optimization", Algorithm 2.
    """

    name: Literal["fedadagrad"] = "fedadagrad"
    betas: tuple[Beta, Beta] = Field(
        (0.0, 0.0), description="Decay of the gradient's average. The second has no effect."
    )

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        gain, _, _, lr, eps = coefficients
        m, v = lerp(state[0], g, gain), state[1] + g * g
        return -lr * ratio(m, sqrt(v) + eps), (m, v)
