"""Adam and AdamW, and what their relatives share with them."""

from math import sqrt
from typing import Literal

from pydantic import Field

from gradwire_service.optim.fields import Betas, Decoupled, Eps, WeightDecay
from gradwire_service.optim.kernels.maths import ZERO, helper, larger, lerp, power, ratio
from gradwire_service.optim.rule import ElementwiseRule, Floats, Slot, StepInfo


class Moments(ElementwiseRule):
    """A rule on the moving averages m of the gradient and v of its square."""

    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-8

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("exp_avg"), Slot("exp_avg_sq")


@helper
def decays(betas: tuple[float, float]) -> Floats:
    return 1 - betas[0], betas[1], 1 - betas[1]


@helper
def moments(decay: Floats, g: float, state: Floats) -> tuple[float, float]:
    """The new m and v, given coefficients that start with `decays`."""
    return lerp(state[0], g, decay[0]), decay[1] * state[1] + decay[2] * g * g


@helper
def corrections(betas: tuple[float, float], step: int) -> tuple[float, float]:
    """The bias corrections: what m and √v are divided by, because they start from zero."""
    return 1 - power(betas[0], step), sqrt(1 - power(betas[1], step))


class _Adam(Moments):
    amsgrad: bool = Field(False, description="Divide by the largest v so far.")
    eps_before_correction: bool = Field(False, description="Add eps to √v, not √v̂, as Keras does.")

    family = "adam"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return *super().slots, Slot("max_exp_avg_sq", used=self.amsgrad)

    def coefficients(self, at: StepInfo) -> Floats:
        first, second = corrections(self.betas, at.step)
        eps = self.eps if at.sparse or self.eps_before_correction else self.eps * second
        return *decays(self.betas), at.lr * second / first, eps, self.amsgrad

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        step_size, eps, amsgrad = coefficients[3:]
        m, v = moments(coefficients, g, state)
        peak = larger(state[2] if amsgrad else ZERO, v)
        return -step_size * ratio(m, sqrt(peak) + eps), (m, v, peak if amsgrad else state[2])


class Adam(_Adam):
    """Momentum over RMSProp. For sparse rows eps is added to √v, as in torch's SparseAdam.

        m = β₁ m + (1 - β₁) g
        v = β₂ v + (1 - β₂) g²
        m̂ = m / (1 - β₁ᵗ), v̂ = v / (1 - β₂ᵗ)
        delta = -lr m̂ / (√v̂ + eps)

    Kingma and Ba 2015, "Adam: a method for stochastic optimization".
    """

    name: Literal["adam"] = "adam"


class AdamW(_Adam):
    """Adam with its weight decay kept out of the moments.

        delta = -lr (m̂ / (√v̂ + eps) + weight_decay w)

    Loshchilov and Hutter 2019, "Decoupled weight decay regularization".
    """

    name: Literal["adamw"] = "adamw"
    weight_decay: WeightDecay = 1e-2
    decoupled_weight_decay: Decoupled = True
