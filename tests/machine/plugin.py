"""A plug-in of each kind, which the random walks choose from. The model has their maths."""

from typing import Literal

import numpy as np

from gradwire_service.plugin import Aggregator, KernelRule, NumpyRule, Schedule, Slot


class Heavy(KernelRule):
    name: Literal["heavy"] = "heavy"
    momentum: float = 0.0
    slots = (Slot("velocity"),)

    def coefficients(self, at):
        return at.lr, self.momentum

    @staticmethod
    def update(coefficients, g, w, state):
        lr, momentum = coefficients
        velocity = momentum * state[0] + g
        return -lr * velocity, (velocity,)


class HeavyInNumpy(NumpyRule):
    name: Literal["heavy_in_numpy"] = "heavy_in_numpy"
    momentum: float = 0.0

    def state_shapes(self, shape):
        return {"velocity": shape}

    def delta(self, g, w, state, at):
        state["velocity"] = self.momentum * state["velocity"] + g
        return -at.lr * state["velocity"]


class Sawtooth(Schedule):
    name: Literal["sawtooth"] = "sawtooth"

    def multiplier(self, k):
        return 1 / (1 + k % 3)


class Midrange(Aggregator):
    name: Literal["midrange"] = "midrange"
    is_robust = True

    def combine(self, gradients, weights):
        return (gradients.min(axis=0) + np.max(gradients, axis=0)) / 2
