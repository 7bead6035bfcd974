"""What `LocalRounds.state_dict` holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gradwire.adapter import Checkpoint
from gradwire.local_rounds.model import Model
from gradwire.local_rounds.streaming.plan import Plan
from gradwire.local_rounds.streaming.saved import SavedStream
from gradwire.protocol import safetensors
from gradwire.protocol.dtypes import dtype_named
from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array, Layout
from gradwire.stepping.replies import StepReply

_FORMAT_KEY = "gradwire_rounds"
_WHOLE, _STREAMED = 1, 2  # Release 0.1.0 reads the first, and must refuse the second.


@dataclass
class SavedRound:
    """The outer optimizer's state and the round in progress.

    It includes the trained weights, so the model's own state may be loaded before or after it.
    """

    checkpoint: Checkpoint
    """The outer optimizer's state. Its `params` are the round's start."""
    types: dict[str, np.dtype[Any]]
    """The model's float types when the round began."""
    trained: dict[str, Array]
    """The tensors that have changed since the round began. There are none between rounds."""
    is_void: bool
    """Whether the model may have been trained from other weights, so the round must not count."""
    unreported: StepReply | None
    """The reply to a `sync` that ended its round but was interrupted before it returned."""
    stream: SavedStream | None
    """Where the round is, if it is counted in `local_steps`."""

    def to_dict(self, layout: Layout, model: Model) -> dict[str, Any]:
        """Uses only types that `torch.load(weights_only=True)` reads, so no NumPy arrays."""
        state = {
            _FORMAT_KEY: _STREAMED if self.stream else _WHOLE,
            "checkpoint": model.pack(self.checkpoint.file(layout)),
            "types": {name: dtype.name for name, dtype in self.types.items()},
            "trained": _packed(self.trained, model),
            "is_void": self.is_void,
            "unreported": self.unreported and self.unreported._asdict(),
        }
        if stream := self.stream:
            state |= {"stream": stream.numbers(), "anchors": _packed(stream.anchors, model)}
        return state

    @classmethod
    def from_dict(cls, state: Mapping[str, Any], layout: Layout) -> Self:
        if not isinstance(state, Mapping) or _FORMAT_KEY not in state:
            raise Invalid("This is not what LocalRounds.state_dict() returns.")
        if state[_FORMAT_KEY] not in (_WHOLE, _STREAMED):
            raise Invalid("This state is from a newer release of Gradwire. Upgrade the client.")
        checkpoint = Checkpoint.read(_unpacked(state["checkpoint"]))
        _check_shapes(checkpoint.params, layout)
        stream = None
        if state[_FORMAT_KEY] == _STREAMED:
            stream = SavedStream.of(state["stream"], _tensors(state["anchors"]))
        return cls(
            checkpoint,
            {name: dtype_named(dtype) for name, dtype in state["types"].items()},
            _tensors(state["trained"]),
            state["is_void"],
            state["unreported"] and StepReply(**state["unreported"]),
            stream,
        )

    def check_fits(self, plan: Plan | None) -> None:
        """Refuse a state whose updates and schedule count other fragments than this plan's."""
        saved, own = (each.fragments if each else 1 for each in (self.stream, plan))
        if saved != own:
            raise Invalid(f"This state was saved with fragments={saved}, and here it is {own}.")
        if self.stream and self.stream.unmerged and not plan:
            raise Invalid("This state has an exchange to merge, so loading it needs local_steps.")


def _packed(tensors: Mapping[str, Array], model: Model) -> Any:
    return model.pack(b"".join(safetensors.dump(tensors)))


def _tensors(file: Any) -> dict[str, Array]:
    return safetensors.load(_unpacked(file))[0]


def _unpacked(file: Any) -> bytes:
    """The inverse of `Model.pack`. `map_location` may have put a tensor on any device."""
    return file if isinstance(file, bytes) else bytes(file.numpy(force=True))


def _check_shapes(params: Mapping[str, Array], layout: Layout) -> None:
    saved = {name: array.shape for name, array in params.items()}
    own = dict(zip(layout.names, layout.shapes, strict=True))
    for name in saved | own:
        if saved.get(name) != own.get(name):
            there, here = (list(s[name]) if name in s else "not shared" for s in (saved, own))
            raise Invalid(f"{quoted(name)} is {there} in the saved state and {here} in this model.")
