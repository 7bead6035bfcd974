from math import sqrt
from typing import Literal

from gradwire_service.optim.kernels.maths import power, ratio
from gradwire_service.optim.rule import Floats, StepInfo
from gradwire_service.optim.rules.adam import Moments, corrections, decays, moments


class RAdam(Moments):
    """Adam that holds back while v rests on few samples, in place of a warm-up.

        R = 2 / (1 - β₂) - 1, and Rₜ = R - 2 t β₂ᵗ / (1 - β₂ᵗ)
        r = √((Rₜ - 4) (Rₜ - 2) R / ((R - 4) (R - 2) Rₜ))
        delta = -lr m̂ r √(1 - β₂ᵗ) / (√v + eps) once Rₜ > 5, and -lr m̂ before

    Liu et al. 2020, "On the variance of the adaptive learning rate and beyond".
    """

    name: Literal["radam"] = "radam"

    family = "adam"

    def coefficients(self, at: StepInfo) -> Floats:
        first, second = corrections(self.betas, at.step)
        decayed = power(self.betas[1], at.step)
        limit = 2 / (1 - self.betas[1]) - 1
        samples = limit - 2 * at.step * decayed / (1 - decayed)
        if samples <= 5:
            return *decays(self.betas), at.lr / first, 0.0, 1.0
        r = sqrt((samples - 4) * (samples - 2) * limit / ((limit - 4) * (limit - 2) * samples))
        return *decays(self.betas), at.lr / first * r * second, 1.0, self.eps

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        step_size, adaptive, eps = coefficients[3:]
        m, v = moments(coefficients, g, state)
        return -step_size * ratio(m, adaptive * sqrt(v) + eps), (m, v)
