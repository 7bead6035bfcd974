"""What the service answers to a step."""

from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol import buffers, media, packing, safetensors
from gradwire.protocol.codecs import CODECS
from gradwire.protocol.errors import GradwireError
from gradwire.protocol.layout import Array, Layout, Packed, Selection
from gradwire.transport.messages import Reply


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

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "StepReply":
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
        )

    @classmethod
    def unused(cls, step: int, reason: str) -> "StepReply":
        """For a gradient in whose place the client fetched the parameters."""
        return cls.of({"step": step, "applied": False, "body": "params", "reason": reason})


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


def read_tensors(layout: Layout, reply: Reply) -> Packed:
    """The deltas or parameters in a binary reply."""
    if reply.headers.get("content-type") == media.SAFETENSORS:
        return packing.pack(layout, safetensors.with_rows(safetensors.load(reply.body)[0]))
    selection = selection_of(layout, reply)
    if "gradwire-wire" not in reply.headers:
        _check_length(reply, selection.size * layout.dtype.itemsize)
        return Packed(selection, np.frombuffer(reply.body, layout.dtype))
    values = buffers.empty(selection.size, layout.dtype)
    read_values(reply, values)
    return Packed(selection, values)


def selection_of(layout: Layout, reply: Reply) -> Selection:
    return media.from_skip(layout, reply.headers.get("gradwire-skip", ""))


def read_values(reply: Reply, values: Array) -> None:
    """Copy or decode a raw body."""
    if wire := CODECS.get(reply.headers.get("gradwire-wire", "")):
        _check_length(reply, wire.nbytes(len(values)))
        wire.decode(np.frombuffer(reply.body, np.uint8), values)
    else:
        _check_length(reply, values.nbytes)
        values[:] = np.frombuffer(reply.body, values.dtype)


def _check_length(reply: Reply, expected: int) -> None:
    if len(reply.body) != expected:
        raise GradwireError(f"A reply has {len(reply.body)} bytes of tensors, not {expected}.")
