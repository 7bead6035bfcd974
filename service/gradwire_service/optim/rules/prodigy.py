"""Prodigy's formulas. `distance.py` runs them in order, since its tensors share one estimate."""

import math
from typing import ClassVar, Literal, NamedTuple

from pydantic import Field

from gradwire_service.optim.fields import Beta, Betas, Decoupled, Eps, Rate
from gradwire_service.optim.kernels.maths import ratio
from gradwire_service.optim.rule import Floats, Rule, Slot, StepInfo
from gradwire_service.optim.rules.adam import corrections, decays, moments

MEASURE = "measure_progress"
"""The kernel that sums what the estimate needs."""


class Estimate(NamedTuple):
    """The state that all tensors share, under the names that the authors' code gives it."""

    d: float
    d_max: float
    d_numerator: float
    k: float  # Counts the updates.


class Prodigy(Rule):
    """Adam with no rate to tune. It estimates the distance d from the start to the solution.

        m = β₁ m + (1 - β₁) d g
        v = β₂ v + (1 - β₂) (d g)²
        r = β₃ r + lr d² ⟨g, p0 - w⟩ / d0
        s = β₃ s + lr d² g / d0
        d' = max(d, d_coef r / ‖s‖₁)
        delta = -lr d (m / (√v + d' eps) + weight_decay w)

    Leave `lr` at 1, with a schedule if you like, and tune `d_coef` if you must. All groups that
    use it share d, so they must agree on `d0`, `d_coef`, `growth_rate` and β₃. The sums are over
    the tensors in the step. Those with an `lr` of 0 are left out, and their moments stand still.
    p0 is the first parameters. Replacing a parameter restarts its p0, and keeps d.

    Mishchenko and Defazio 2024, "Prodigy: an expeditiously adaptive parameter-free learner".
    """

    name: Literal["prodigy"] = "prodigy"
    lr: Rate = 1.0
    decoupled_weight_decay: Decoupled = True
    betas: Betas = (0.9, 0.999)
    beta3: Beta | None = Field(None, description="Decay of r and s. Null means √β₂.")
    eps: Eps = 1e-8
    d0: float = Field(1e-6, gt=0, description="The first d. It should be too small.")
    d_coef: float = Field(1.0, gt=0, description="Scales the estimate.")
    growth_rate: float | None = Field(
        None, ge=1, description="The most that an update multiplies d by, once it has left d0."
    )
    use_bias_correction: bool = Field(False, description="Apply Adam's bias correction to lr.")
    safeguard_warmup: bool = Field(
        False, description="Leave lr out of s, so that a warm-up does not inflate d."
    )

    elementwise = False
    needs_params: ClassVar = True
    passes = (MEASURE,)
    slots: ClassVar = Slot("exp_avg"), Slot("exp_avg_sq"), Slot("s"), Slot("p0", is_point=True)
    shared = tuple(map(Slot, Estimate._fields))
    step_values = (1.0, 1.0, 1.0)  # d, d' and β₃.

    @property
    def shared_options(self) -> dict[str, float | None]:
        options = {"d0": self.d0, "d_coef": self.d_coef, "growth_rate": self.growth_rate}
        return options | {"beta3 (by default √betas[1])": self.sum_decay}

    @property
    def sum_decay(self) -> float:
        return math.sqrt(self.betas[1]) if self.beta3 is None else self.beta3

    def first_estimate(self) -> Estimate:
        return Estimate(d=self.d0, d_max=self.d0, d_numerator=0.0, k=0.0)

    def rate(self, lr: float, estimate: Estimate) -> float:
        """What the kernels are given as `lr`."""
        first, second = corrections(self.betas, int(estimate.k) + 1)
        return lr * estimate.d * (second / first if self.use_bias_correction else 1.0)

    def next_estimate(self, old: Estimate, progress: float, s_norm: float) -> Estimate:
        """`progress` is the sum of rate ⟨g, p0 - w⟩, and `s_norm` is ‖s‖₁ after this update."""
        if s_norm == 0:
            return old
        numerator = self.sum_decay * old.d_numerator + old.d / self.d0 * progress
        d_max = max(old.d_max, self.d_coef * numerator / s_norm)
        d = d_max if old.d == self.d0 else min(d_max, old.d * (self.growth_rate or math.inf))
        return Estimate(d, d_max, numerator, old.k + 1)

    def coefficients(self, at: StepInfo) -> Floats:
        d, next_d, beta3 = self.step_values
        if at.lr == 0:
            return 0.0, 1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0
        gain = d / self.d0 * (d if self.safeguard_warmup else at.lr)
        return *decays(self.betas), beta3, gain, d, next_d * self.eps, at.lr

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        beta3, gain, d, eps, rate = coefficients[3:]
        m, v = moments(coefficients, d * g, state)
        return -rate * ratio(m, math.sqrt(v) + eps), (m, v, beta3 * state[2] + gain * g, state[3])
