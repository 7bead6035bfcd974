"""Rules that change one part of Adam."""

from math import sqrt
from typing import Literal

from pydantic import Field

from gradwire_service.optim.kernels.maths import helper, larger, lerp, power, ratio, sign
from gradwire_service.optim.rule import Eps, Floats, InitialSquares, Rate, Slot, Tick, Update
from gradwire_service.optim.rules.adam import Moments, corrections, decays, moments


@helper
def _warmed_momentum(beta: float, momentum_decay: float, step: int) -> float:
    return beta * (1 - 0.5 * power(0.96, step * momentum_decay))


class NAdam(Moments):
    """Adam with Nesterov's look-ahead.

        μₜ = β₁ (1 - 0.96 ^ (t momentum_decay) / 2), and Pₜ is their product so far
        delta = -lr ((1 - μₜ) g / (1 - Pₜ) + μₜ₊₁ m / (1 - Pₜ₊₁)) / (√v̂ + eps)

    Dozat 2016, "Incorporating Nesterov momentum into Adam".
    """

    name: Literal["nadam"] = "nadam"
    lr: Rate = 2e-3
    momentum_decay: float = Field(4e-3, ge=0, description="How fast μ rises to β₁.")

    scalars = (Slot("mu_product", fill=1.0),)

    def advance(self, at: Tick) -> Floats:
        return (at.scalars[0] * _warmed_momentum(self.betas[0], self.momentum_decay, at.step),)

    def coefficients(self, at: Tick) -> Floats:
        mu = _warmed_momentum(self.betas[0], self.momentum_decay, at.step)
        mu_next = _warmed_momentum(self.betas[0], self.momentum_decay, at.step + 1)
        product, second = at.scalars[0] * mu, corrections(self.betas, at.step)[1]
        of_g = at.lr * second * (1 - mu) / (1 - product)
        of_m = at.lr * second * mu_next / (1 - product * mu_next)
        return *decays(self.betas), of_g, of_m, self.eps * second

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        of_g, of_m, eps = coefficients[3:]
        m, v = moments(coefficients, g, state)
        return -ratio(of_g * g + of_m * m, sqrt(v) + eps), (m, v)


class RAdam(Moments):
    """Adam that holds back while v rests on few samples, in place of a warm-up.

        R = 2 / (1 - β₂) - 1, and Rₜ = R - 2 t β₂ᵗ / (1 - β₂ᵗ)
        r = √((Rₜ - 4) (Rₜ - 2) R / ((R - 4) (R - 2) Rₜ))
        delta = -lr m̂ r √(1 - β₂ᵗ) / (√v + eps) once Rₜ > 5, and -lr m̂ before

    Liu et al. 2020, "On the variance of the adaptive learning rate and beyond".
    """

    name: Literal["radam"] = "radam"

    @property
    def family(self) -> str:
        return "adam"

    def coefficients(self, at: Tick) -> Floats:
        first, second = corrections(self.betas, at.step)
        decayed = power(self.betas[1], at.step)
        limit = 2 / (1 - self.betas[1]) - 1
        samples = limit - 2 * at.step * decayed / (1 - decayed)
        if samples <= 5:
            return *decays(self.betas), at.lr / first, 0.0, 1.0
        r = sqrt((samples - 4) * (samples - 2) * limit / ((limit - 4) * (limit - 2) * samples))
        return *decays(self.betas), at.lr / first * r * second, 1.0, self.eps

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        step_size, adaptive, eps = coefficients[3:]
        m, v = moments(coefficients, g, state)
        return -step_size * ratio(m, adaptive * sqrt(v) + eps), (m, v)


class Adamax(Moments):
    """Adam with the largest recent gradient in place of √v.

        u = max(β₂ u, |g| + eps)
        delta = -lr m̂ / u

    Kingma and Ba 2015, "Adam: a method for stochastic optimization", section 7.
    """

    name: Literal["adamax"] = "adamax"
    lr: Rate = 2e-3

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("exp_avg"), Slot("exp_inf")

    def coefficients(self, at: Tick) -> Floats:
        beta1, beta2 = self.betas
        return 1 - beta1, beta2, at.lr / (1 - power(beta1, at.step)), self.eps

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        gain, beta2, step_size, eps = coefficients
        m, u = lerp(state[0], g, gain), larger(beta2 * state[1], abs(g) + eps)
        return -step_size * ratio(m, u), (m, u)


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

    def coefficients(self, at: Tick) -> Floats:
        first, second = corrections(self.betas, at.step)
        return 1 - self.betas[0], 1 - self.betas[1], at.lr * second / first, self.eps * second

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        gain1, gain2, step_size, eps = coefficients
        m, v = state
        m, v = lerp(m, g, gain1), v - gain2 * sign(v - g * g) * (g * g)
        return -step_size * ratio(m, sqrt(v) + eps), (m, v)
