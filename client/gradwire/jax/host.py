"""The side of a transformation that runs outside XLA, on NumPy arrays."""

import threading
import zlib
from typing import Any, NamedTuple

import numpy as np

from gradwire.client import Client
from gradwire.jax.crossing import Shaped
from gradwire.jax.mirror import Mark, Mirror, Tensors
from gradwire.protocol.errors import Invalid, StepConflict, quoted
from gradwire.session import Session
from gradwire.transport.files import Source
from gradwire.transport.link import to_json
from gradwire.trees import session_dtype

_LONGEST_ID = 128
_FORGOTTEN_AFTER = 30 * 86_400  # Seconds. Optax has no moment at which a state is closed.


class RemoteState(NamedTuple):
    """A place in a session. It is all arrays, so it can go wherever an Optax state does."""

    id: Any
    """The session's id, as bytes padded with zeros."""
    calls: Any
    step: Any
    settings: Any
    """A checksum of the arguments to `remote`."""


STATE_SHAPES = RemoteState(Shaped((_LONGEST_ID,), np.uint8), *[Shaped((), np.int32)] * 3)


class Host:
    def __init__(
        self, client: Client, id: str | None, worker: str | int | None, settings: dict[str, Any]
    ) -> None:
        self.settings = settings
        self._client = client
        self._id = id
        self._worker = worker
        self._checksum = zlib.crc32(to_json(settings, sort_keys=True).encode()) >> 1
        self._mirrors: dict[str, Mirror] = {}
        self._attaching = threading.Lock()

    def create(self, params: Tensors) -> RemoteState:
        if not params:  # As for a label of optax.partition that no tensor has.
            return self._state("", Mark(0, 0))
        defaults: dict[str, Any] = {"dtype": session_dtype(params.values())}
        if self._id is None:
            defaults["ttl_seconds"] = _FORGOTTEN_AFTER
        settings = defaults | self.settings
        theirs = {name: np.array(array, settings["dtype"]) for name, array in params.items()}
        session = self._client.create(theirs, id=self._id, worker=self._worker, **settings)
        mirror = self._mirrors[session.id] = Mirror(session, theirs, params)
        return self._state(session.id, mirror.mark)

    def update(
        self, state: RemoteState, grads: Tensors, params: Tensors | None, options: Tensors
    ) -> tuple[Tensors, RemoteState]:
        if not grads:
            return {}, state
        if state.settings != self._checksum:
            raise Invalid(
                "This state comes from a remote() with other settings, which its session keeps. "
                "Use the same ones, and change them with optimizer.session(state).patch(...)."
            )
        mirror = self.mirror(state, params)
        updates, mark = mirror.update(_mark(state), grads, params, options)
        return {name: updates[name] for name in grads}, self._state(mirror.session.id, mark)

    def session(self, state: RemoteState) -> Session:
        """A handle of its own, so that what is done through it comes to a mirror as news."""
        return self._client.session(_id(state), worker=self._worker, join=False)

    def mirror(self, state: RemoteState, params: Tensors | None) -> Mirror:
        with self._attaching:
            if (mirror := self._mirrors.get(_id(state))) is None:
                mirror = self._mirrors[_id(state)] = self._attach(state)
        _check_shapes(mirror.session, params)
        return mirror

    def restore(self, state: RemoteState, checkpoint: Source) -> RemoteState:
        session = self._client.restore(checkpoint, id=_id(state), worker=self._worker, replace=True)
        mirror = self._mirrors[session.id] = Mirror(session, session.params())
        return self._state(session.id, mirror.mark)

    def _attach(self, state: RemoteState) -> Mirror:
        """Go on from a state that another process saved."""
        session = self._client.session(_id(state), worker=self._worker)
        mirror = Mirror(session, session.params())
        if mirror.mark.step != state.step:
            raise StepConflict(
                f"This state is from step {state.step} of the session {quoted(session.id)}, which "
                f"is at step {mirror.mark.step}. Go back with optimizer.restore(state, checkpoint),"
                " or go on from there by giving remote() that id and calling init.",
                step=mirror.mark.step,
            )
        mirror.mark = _mark(state)
        return mirror

    def _state(self, id: str, mark: Mark) -> RemoteState:
        padded = np.frombuffer(id.encode().ljust(_LONGEST_ID, b"\0"), np.uint8)
        return RemoteState(padded, *map(np.int32, (*mark, self._checksum)))


def _check_shapes(session: Session, params: Tensors | None) -> None:
    if params is None:
        return
    shapes = dict(zip(session.layout.names, session.layout.shapes, strict=True))
    if odd := shapes.items() ^ {name: array.shape for name, array in params.items()}.items():
        raise Invalid(f"The parameters differ from the session's at {quoted(min(odd)[0])}.")


def _id(state: RemoteState) -> str:
    return np.asarray(state.id).tobytes().rstrip(b"\0").decode()


def _mark(state: RemoteState) -> Mark:
    return Mark(int(state.calls), int(state.step))
