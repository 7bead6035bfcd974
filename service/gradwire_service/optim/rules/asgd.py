from typing import ClassVar, Literal

from pydantic import Field

from gradwire.protocol.layout import Array
from gradwire_service.optim.fields import Rate
from gradwire_service.optim.kernels.maths import ONE, helper, larger, lerp, power
from gradwire_service.optim.rule import ElementwiseRule, Floats, Slot, StepInfo


@helper
def _next_eta(rule: "ASGD", at: StepInfo) -> float:
    fall = power(1 + rule.lambd * at.lr * at.step, abs(rule.alpha))
    return at.lr / fall if rule.alpha >= 0 else at.lr * fall


class ASGD(ElementwiseRule):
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
    slots: ClassVar = (Slot("ax", is_point=True),)
    scalars = (Slot("eta"), Slot("mu", fill=1.0))

    @property
    def needs_params(self) -> bool:
        return super().needs_params or self.lambd != 0

    def advance(self, at: StepInfo) -> Floats:
        return _next_eta(self, at), 1 / larger(1.0, at.step - self.t0)

    def coefficients(self, at: StepInfo) -> Floats:
        eta = at.scalars[0] if at.step > 1 else at.lr
        if self.lambd < 0 or self.alpha < 0:
            eta += 0 * _next_eta(self, at)  # NaN, which refuses the step, if that is not finite.
        decoupled = at.lr * self.weight_decay if self.decoupled_weight_decay else 0.0
        return eta, eta * self.lambd + decoupled, at.scalars[1]

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        eta, decay, mu = coefficients
        delta = -eta * g - decay * w
        return delta, (w + delta if mu == ONE else lerp(state[0], w + delta, mu),)

    def eval_point(self, w: Array, ax: Array) -> Array:
        return ax
