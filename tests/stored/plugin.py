"""The plug-ins that the fixtures were made with. Like them, this file never changes."""

import math
from typing import Literal

import numpy as np

from gradwire_service.plugin import (
    Aggregator,
    Beta,
    Decoupled,
    Eps,
    Field,
    KernelRule,
    NumpyRule,
    Schedule,
    Slot,
    lerp,
    ratio,
)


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


class Whiten(NumpyRule):
    """Divides each matrix's gradient by the root of the running covariance of its rows."""

    name: Literal["whiten"] = "whiten"
    beta: Beta = 0.9

    def state_shapes(self, shape):
        return {"covariance": (shape[0], shape[0])} if len(shape) == 2 else {}

    def delta(self, g, w, state, at):
        if g.ndim != 2:
            return -at.lr * np.sign(g)
        state["covariance"] = self.beta * state["covariance"] + (1 - self.beta) * g @ g.T
        values, vectors = np.linalg.eigh(state["covariance"])
        return -at.lr * (vectors / np.sqrt(abs(values) + 1e-6)) @ vectors.T @ g


class InverseRoot(Schedule):
    """Falls with the root of the number of updates."""

    name: Literal["inverse_root"] = "inverse_root"
    steps: float = Field(100, gt=0)

    def multiplier(self, k):
        return (1 + k / self.steps) ** -0.5


class SignVote(Aggregator):
    """For each parameter, the sign that has the most weight behind it."""

    name: Literal["sign_vote"] = "sign_vote"
    size: float = Field(1.0, gt=0, description="The size of each value in the result.")

    def combine(self, gradients, weights):
        return self.size * np.sign(weights @ np.sign(gradients))
