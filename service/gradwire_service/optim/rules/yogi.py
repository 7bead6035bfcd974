from math import sqrt
from typing import Literal

from gradwire_service.optim.fields import Eps, InitialSquares, Rate
from gradwire_service.optim.kernels.maths import lerp, ratio, sign
from gradwire_service.optim.rule import Floats, Slot, StepInfo
from gradwire_service.optim.rules.adam import Moments, corrections, decays


class Yogi(Moments):
    """Adam whose v moves by an amount that does not depend on v, so it cannot collapse.

        v -= (1 - β₂) sign(v - g²) g²
        delta = -lr m̂ / (√v̂ + eps)

    Zaheer et al. 2018, "Adaptive methods for nonconvex optimization".
    """

    name: Literal["yogi"] = "yogi"
    lr: Rate = 1e-2
    eps: Eps = 1e-3
    initial_accumulator_value: InitialSquares = 1e-6

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("exp_avg"), Slot("exp_avg_sq", fill=self.initial_accumulator_value)

    def coefficients(self, at: StepInfo) -> Floats:
        first, second = corrections(self.betas, at.step)
        return *decays(self.betas), at.lr * second / first, self.eps * second

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        gain1, _, gain2, step_size, eps = coefficients
        m, v = state
        m, v = lerp(m, g, gain1), v - gain2 * sign(v - g * g) * (g * g)
        return -step_size * ratio(m, sqrt(v) + eps), (m, v)
