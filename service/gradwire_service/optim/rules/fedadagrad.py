from math import sqrt
from typing import Literal

from pydantic import Field

from gradwire_service.optim.fields import Beta
from gradwire_service.optim.kernels.maths import lerp, ratio
from gradwire_service.optim.rule import Floats
from gradwire_service.optim.rules.fedadam import Federated


class FedAdagrad(Federated):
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
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        gain, _, _, lr, eps = coefficients
        m, v = lerp(state[0], g, gain), state[1] + g * g
        return -lr * ratio(m, sqrt(v) + eps), (m, v)
