"""Gradient descent, with momentum in torch's form and in the textbook's."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from gradwire.protocol.layout import Array
from gradwire_service.optim.fields import MomentumFactor
from gradwire_service.optim.rule import ElementwiseRule, Floats, Slot, StepInfo


class SGD(ElementwiseRule):
    """Gradient descent as in torch. The buffer holds gradients, so a new rate acts at once.

        a = momentum a + (1 - dampening) g
        delta = -lr a, or with `nesterov` -lr (g + momentum a)

    Sutskever et al. 2013, "On the importance of initialization and momentum in deep learning".
    """

    name: Literal["sgd"] = "sgd"
    momentum: MomentumFactor = 0.0
    dampening: float = Field(0.0, description="Share of each gradient left out of a.")
    nesterov: bool = Field(False, description="Look ahead along the momentum.")
    dampen_first_step: bool = Field(False, description="Start from a = 0, where torch takes a = g.")

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        # An explicit momentum of 0 is allowed, because a warm-up or one group may need it.
        if self.nesterov and "momentum" not in self.model_fields_set:
            raise ValueError("nesterov needs a momentum")
        return self

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("momentum_buffer", used=self.momentum != 0),)

    def coefficients(self, at: StepInfo) -> Floats:
        dampened = at.step > 1 or self.dampen_first_step != 0
        return at.lr, self.momentum, 1 - self.dampening if dampened else 1.0, self.nesterov

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        lr, momentum, gain, nesterov = coefficients
        (a,) = state
        if momentum:
            a = momentum * a + gain * g
            g = g + momentum * a if nesterov else a
        return -lr * g, (a,)


class _Velocity(ElementwiseRule):
    momentum: MomentumFactor = 0.9

    family = "momentum"
    slots: ClassVar = (Slot("velocity"),)

    def coefficients(self, at: StepInfo) -> Floats:
        return at.lr, self.momentum


class Momentum(_Velocity):
    """The heavy ball, also Keras's. The velocity holds steps, so it outlasts a change of rate.

        m = momentum m - lr g
        delta = m

    Polyak 1964, "Some methods of speeding up the convergence of iteration methods".
    """

    name: Literal["momentum"] = "momentum"

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        lr, momentum = coefficients
        m = momentum * state[0] - lr * g
        return m, (m,)


class Nesterov(_Velocity):
    """Momentum with the gradient taken ahead. The caller holds that point, and `view=eval` gives θ.

        m = momentum m - lr g
        delta = momentum m - lr g
        θ = w - momentum m

    Nesterov 1983, "A method of solving a convex programming problem with convergence rate O(1/k²)".
    """

    name: Literal["nesterov"] = "nesterov"

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        lr, momentum = coefficients
        m = momentum * state[0] - lr * g
        return momentum * m - lr * g, (m,)

    def eval_point(self, w: Array, m: Array) -> Array:
        return w - self.momentum * m
