"""AdEMAMix as a plug-in: gradwire serve --plugin examples/plugins/ademamix.py"""

import math
from typing import Literal

from gradwire_service.plugin import Beta, Decoupled, Eps, Field, KernelRule, Slot, lerp, ratio


class AdEMAMix(KernelRule):
    """Adam with a second, much slower momentum (Pagliardini et al. 2024)."""

    name: Literal["ademamix"] = "ademamix"
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)
    alpha: float = Field(5.0, ge=0, description="The weight of the slow momentum.")
    eps: Eps = 1e-8
    decoupled_weight_decay: Decoupled = True

    slots = (Slot("exp_avg"), Slot("exp_avg_sq"), Slot("exp_avg_slow"))

    def coefficients(self, at):
        b1, b2, b3 = self.betas
        return at.lr, self.alpha, self.eps, 1 - b1, 1 - b2, 1 - b3, 1 - b1**at.step, 1 - b2**at.step

    @staticmethod
    def update(coefficients, g, w, state):
        lr, alpha, eps, gain1, gain2, gain3, bias1, bias2 = coefficients
        m, v, s = lerp(state[0], g, gain1), lerp(state[1], g * g, gain2), lerp(state[2], g, gain3)
        return -lr * ratio(m / bias1 + alpha * s, math.sqrt(v / bias2) + eps), (m, v, s)
