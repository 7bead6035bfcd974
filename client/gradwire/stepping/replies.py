"""What the service answers to a step."""

from typing import Any, NamedTuple

from gradwire.protocol.errors import GradwireError


class StepReply(NamedTuple):
    """The fields of a step's reply. Those that do not apply to the session are None."""

    step: int
    applied: bool
    """Whether the gradient was used; if not, `reason` says why."""
    replaced: bool
    """Whether the reply held parameters in place of deltas."""
    lr: float | None
    grad_norm: float | None
    reason: str | None
    staleness: int | None
    damping: float | None
    restarted: bool
    done: bool = False
    """Whether the run is over, at its best point; `reason` says why. Needs `stop` or a solver."""
    converged: bool = False
    """Whether it is `done` because it found a minimum, and did not give up."""
    epsilon: float | None = None
    """With `privacy`: what the session has spent so far."""

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "StepReply":
        """The reply that has these header fields."""
        get = fields.get
        return cls(
            fields["step"],
            fields["applied"],
            fields["body"] == "params",
            get("lr"),
            get("grad_norm"),
            get("reason"),
            get("staleness"),
            get("damping"),
            get("restarted", False),
            get("done", False),
            get("converged", False),
            get("epsilon"),
        )

    @classmethod
    def unused(cls, step: int, reason: str) -> "StepReply":
        """The reply for a gradient that the client dropped, fetching the parameters instead."""
        return cls.of({"step": step, "applied": False, "body": "params", "reason": reason})


class SendReply(NamedTuple):
    """The reply to a gradient that was sent without waiting for its result."""

    step: int
    pending: bool
    """Whether the gradient is in a round that is still open."""
    applied: bool
    """Whether it was used already. If it is not `pending` either, `reason` says why."""
    reason: str | None


class ParamsReplaced(GradwireError):
    """`step` has no deltas to give. Replace your parameters with `params`, and go on."""

    code = "params-replaced"
    params: Any
    reply: StepReply

    @classmethod
    def of(cls, params: Any, reply: StepReply) -> "ParamsReplaced":
        error = cls(
            "The service answered with parameters, not deltas. Replace yours with this error's "
            f"`params`, or call update(params, grads), which does so. {reply.reason or ''}".strip()
        )
        error.params, error.reply = params, reply
        return error
