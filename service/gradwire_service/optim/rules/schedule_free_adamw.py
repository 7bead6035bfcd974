from math import sqrt
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from gradwire.protocol.layout import Array
from gradwire_service.optim.fields import Beta, Decoupled, Eps, Rate
from gradwire_service.optim.kernels.maths import helper, larger, power, ratio
from gradwire_service.optim.rule import ElementwiseRule, Floats, Slot, StepInfo


@helper
def _rate_and_weights(rule: "ScheduleFreeAdamW", at: StepInfo) -> tuple[float, float, float]:
    """The rate after warm-up, the highest so far, and this step's weight in the average."""
    lr = at.lr * at.step / rule.warmup_steps if at.step < rule.warmup_steps else at.lr
    lr_max = larger(lr, at.scalars[1])
    return lr, lr_max, power(float(at.step), rule.r) * power(lr_max, rule.weight_lr_power)


class ScheduleFreeAdamW(ElementwiseRule):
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
    slots: ClassVar = Slot("z", is_point=True), Slot("exp_avg_sq")

    def advance(self, at: StepInfo) -> Floats:
        _, lr_max, weight = _rate_and_weights(self, at)
        return at.scalars[0] + weight, lr_max

    def coefficients(self, at: StepInfo) -> Floats:
        beta1, beta2 = self.betas
        lr, _, weight = _rate_and_weights(self, at)
        share = ratio(weight, at.scalars[0] + weight)
        second = sqrt(1 - power(beta2, at.step))
        decay = lr * self.weight_decay if self.decoupled_weight_decay else 0.0
        reach = 1 - beta1 * (1 - share)
        return beta2, 1 - beta2, lr * second, self.eps * second, decay, share, reach

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        beta2, gain, step_size, eps, decay, share, reach = coefficients
        z, v = state
        v = beta2 * v + gain * g * g
        move = -step_size * ratio(g, sqrt(v) + eps) - decay * w
        return share * (z - w) + reach * move, (z + move, v)

    def eval_point(self, w: Array, z: Array, v: Array) -> Array:
        x: Array = w + (1 - 1 / self.betas[0]) * (z - w)
        return x
