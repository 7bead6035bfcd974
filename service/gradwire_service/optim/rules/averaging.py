"""Rules whose answer, at `view=eval`, is an average of the points that they pass."""

from math import sqrt
from typing import Annotated, Literal

from pydantic import Field

from gradwire.protocol.layout import Array
from gradwire_service.optim.kernels.maths import ONE, helper, larger, lerp, power, ratio
from gradwire_service.optim.rule import (
    Beta,
    Decoupled,
    Eps,
    Floats,
    Rate,
    Rule,
    Slot,
    Tick,
    Update,
)


@helper
def _next_eta(rule: "ASGD", at: Tick) -> float:
    fall = power(1 + rule.lambd * at.lr * at.step, abs(rule.alpha))
    return at.lr / fall if rule.alpha >= 0 else at.lr * fall


class ASGD(Rule):
    """Gradient descent with a falling rate. As in torch, a new lr acts one step late.

        η = lr / (1 + lambd lr (t - 1)) ^ alpha
        delta = -η (g + lambd w)
        ax += (w + delta - ax) / max(1, t - 1 - t0)

    Polyak and Juditsky 1992, "Acceleration of stochastic approximation by averaging".
    """

    name: Literal["asgd"] = "asgd"
    lr: Rate = 1e-2
    lambd: float = Field(1e-4, description="Decay of the weights, and of the rate.")
    alpha: float = Field(0.75, description="The power by which the rate falls.")
    t0: float = Field(1e6, description="The step at which averaging starts.")

    decays_itself = True
    scalars = (Slot("eta"), Slot("mu", fill=1.0))

    @property
    def needs_params(self) -> bool:
        return super().needs_params or self.lambd != 0

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("ax", is_point=True),)

    def advance(self, at: Tick) -> Floats:
        return _next_eta(self, at), 1 / larger(1.0, at.step - self.t0)

    def coefficients(self, at: Tick) -> Floats:
        eta = at.scalars[0] if at.step > 1 else at.lr
        if self.lambd < 0 or self.alpha < 0:
            eta += 0 * _next_eta(self, at)  # NaN, which refuses the step, if that is not finite.
        decoupled = at.lr * self.weight_decay if self.decoupled_weight_decay else 0.0
        return eta, eta * self.lambd + decoupled, at.scalars[1]

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        eta, decay, mu = coefficients
        delta = -eta * g - decay * w
        return delta, (w + delta if mu == ONE else lerp(state[0], w + delta, mu),)

    def eval_point(self, w: Array, ax: Array) -> Array:
        return ax


@helper
def _rate_and_weights(rule: "ScheduleFreeAdamW", at: Tick) -> tuple[float, float, float]:
    """The rate after warm-up, the highest so far, and this step's weight in the average."""
    lr = at.lr * at.step / rule.warmup_steps if at.step < rule.warmup_steps else at.lr
    lr_max = larger(lr, at.scalars[1])
    return lr, lr_max, power(float(at.step), rule.r) * power(lr_max, rule.weight_lr_power)


class ScheduleFreeAdamW(Rule):
    """Averaging in place of a schedule. The caller holds y, and `view=eval` gives x.

        z -= lr (g / (√v̂ + eps) + weight_decay y)
        x = the average of all z so far, weighted by t ^ r max(lr) ^ weight_lr_power
        y = β₁ x + (1 - β₁) z

    Defazio et al. 2024, "The road less scheduled".
    """

    name: Literal["schedule_free_adamw"] = "schedule_free_adamw"
    lr: Rate = 2.5e-3
    decoupled_weight_decay: Decoupled = True
    betas: tuple[Annotated[float, Field(ge=1e-6, lt=1)], Beta] = Field(
        (0.9, 0.999), description="The share of x in y, and the decay of the average of squares."
    )
    eps: Eps = 1e-8
    warmup_steps: int = Field(0, ge=0, le=2**53, description="Steps over which the rate rises.")
    r: float = Field(0.0, ge=0, le=10, description="How much more later steps weigh.")
    weight_lr_power: float = Field(2.0, ge=0, le=10, description="How much less warm-up weighs.")

    decays_itself = True
    scalars = (Slot("weight_sum"), Slot("lr_max"))

    @property
    def slots(self) -> tuple[Slot, ...]:
        return Slot("z", is_point=True), Slot("exp_avg_sq")

    def advance(self, at: Tick) -> Floats:
        _, lr_max, weight = _rate_and_weights(self, at)
        return at.scalars[0] + weight, lr_max

    def coefficients(self, at: Tick) -> Floats:
        beta1, beta2 = self.betas
        lr, _, weight = _rate_and_weights(self, at)
        share = ratio(weight, at.scalars[0] + weight)
        second = sqrt(1 - power(beta2, at.step))
        decay = lr * self.weight_decay if self.decoupled_weight_decay else 0.0
        reach = 1 - beta1 * (1 - share)
        return beta2, 1 - beta2, lr * second, self.eps * second, decay, share, reach

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        beta2, gain, step_size, eps, decay, share, reach = coefficients
        z, v = state
        v = beta2 * v + gain * g * g
        move = -step_size * ratio(g, sqrt(v) + eps) - decay * w
        return share * (z - w) + reach * move, (z + move, v)

    def eval_point(self, w: Array, z: Array, v: Array) -> Array:
        x: Array = w + (1 - 1 / self.betas[0]) * (z - w)
        return x
