"""The optimizer's state as JAX sees it. Users save it, so the format of its arrays is fixed."""

from typing import Any, NamedTuple

import numpy as np

from gradwire.jax.callback import Shaped

_LONGEST_ID = 128


class RemoteState(NamedTuple):
    """Names a session and a step in it. It is all arrays, so it works as any Optax state does."""

    id: Any
    """The session's id, as bytes padded with zeros."""
    calls: Any
    step: Any
    settings: Any
    """A checksum of the arguments to `remote`."""


STATE_SHAPES = RemoteState(Shaped((_LONGEST_ID,), np.uint8), *[Shaped((), np.int32)] * 3)


class RunPosition(NamedTuple):
    """How far a caller has come in its run."""

    calls: int
    """The gradients so far or, with workers, the rounds."""
    step: int
    """The session's `step`, or `~step` if `init` found an earlier run that is still undecided.

    The sign tells such a state from one that the earlier run saved at the same step.
    """

    @property
    def is_undecided(self) -> bool:
        return self.step < 0

    @property
    def session_step(self) -> int:
        return ~self.step if self.is_undecided else self.step


def state_of(id: str, position: RunPosition, checksum: int) -> RemoteState:
    padded = np.frombuffer(id.encode().ljust(_LONGEST_ID, b"\0"), np.uint8)
    return RemoteState(padded, *map(np.int32, (*position, checksum)))


def id_in(state: RemoteState) -> str:
    return np.asarray(state.id).tobytes().rstrip(b"\0").decode()


def position_in(state: RemoteState) -> RunPosition:
    return RunPosition(int(state.calls), int(state.step))
