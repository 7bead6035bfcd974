"""The client's session, for a caller that brings its own gathered gradient and receiver."""

from collections.abc import Sequence
from typing import Any, Unpack

from gradwire.client import Client
from gradwire.session import Session, _hessian
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.query import StepOptions, to_query
from gradwire.stepping.replies import StepReply
from gradwire.torch.weights import Weights
from gradwire.transport.effects import Operation, blocking


class ModelSession(Session):
    """`update` would check and copy each tensor again, which doubles a step of many small ones."""

    @classmethod
    def take_over(cls, client: Client, session: Session) -> "ModelSession":
        """Go on from where `session` stands, with weights that are already the service's."""
        own = cls(client._link, session.settings, session.worker, client._parts)
        own.stepper.move(session.stepper.standing.position)
        return own

    def _advance_model(
        self, weights: Weights, gradient: Gathered, **options: Unpack[StepOptions]
    ) -> Operation[StepReply]:
        return self.stepper.advance(gradient, to_query(options), _hessian(options), weights)

    def _finish_model(self, weights: Weights) -> Operation[StepReply | None]:
        return self.stepper.settle(weights)

    def _adopt(self, weights: Weights) -> Operation[None]:
        return self.stepper.load(weights, is_updated=True, settles=False)

    def _is_updating(self, leaves: Sequence[Any]) -> bool:
        return True  # The optimizer itself keeps its weights equal to those that it uploads.

    advance = blocking(_advance_model)
    finish = blocking(_finish_model)
    adopt = blocking(_adopt)
