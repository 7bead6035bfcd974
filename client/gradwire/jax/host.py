"""The part of a transformation that runs in Python, outside XLA."""

import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from gradwire.adapter import Adapter, Checkpoint, Layout, Phase
from gradwire.client import Client
from gradwire.jax.bundles import Bundles, in_order
from gradwire.jax.lossy_state import SavedError
from gradwire.jax.run import Run
from gradwire.jax.state import RemoteState, RunPosition, id_in, position_in, state_of
from gradwire.jax.weights import CallerWeights
from gradwire.protocol.errors import Conflict, Invalid, NotFound, StepConflict, quoted
from gradwire.protocol.layout import Array
from gradwire.session import Session
from gradwire.stepping.saved_error import Feedback
from gradwire.transport.files import Source
from gradwire.transport.link import to_json
from gradwire.trees import session_dtype
from gradwire.weights import Tensors

# Optax has no call that could delete a session, so those without an `id` expire.
_EXPIRY: dict[str, Any] = {"ttl_seconds": 30 * 86_400}
_OTHER_SETTINGS = (
    "This state comes from a remote() with other settings, which its session keeps. "
    "Use the same ones, and change them with optimizer.session(state).patch(...)."
)
_MOVED_ON = (
    "This state is from step {} of the session {}, which is at step {}. Go back with "
    "optimizer.restore(state, checkpoint), or go on from there by giving remote() that id and "
    "resume=True, and calling init."
)


class Host:
    """Finds or starts the `Run` that a state belongs to, and passes each call on to it.

    All arrays here are NumPy's. Several devices may call at once.
    """

    def __init__(
        self,
        client: Client,
        id: str | None,
        worker: str | int | None,
        resume: bool | None,
        settings: dict[str, Any],
    ) -> None:
        self.settings = settings if id is not None else _EXPIRY | settings
        self._client, self._id, self._worker, self._resume = client, id, worker, resume
        self._checksum = zlib.crc32(to_json(settings, sort_keys=True).encode()) >> 1
        self._runs: dict[str, Run] = {}
        self._for_other_devices: list[RemoteState] = []
        self._lock = threading.Lock()

    def create(self, params: Tensors, *, devices: int) -> RemoteState:
        """Start a run for `init`.

        `devices` is how many devices make this call. With an `id` they share one run, and without
        one each gets its own.
        """
        if not params:  # This happens under optax.partition, for a label that no tensor has.
            return state_of("", RunPosition(0, 0), self._checksum)
        with self._lock:
            if devices > 1 and self._for_other_devices:
                return self._for_other_devices.pop()
            state = self._register(self._open(params))
            self._for_other_devices = [] if self._id is None else [state] * (devices - 1)
            return state

    def update(
        self,
        state: RemoteState,
        grads: Bundles,
        options: Tensors,
        *,
        params: Bundles | None,
        error: SavedError | None,
        devices: int,
    ) -> tuple[list[Array], RemoteState, SavedError | None]:
        """The updates in the order of `grads`, the next state, and the next `error` if given one.

        It keeps no view of `params` or `error`.
        """
        if not grads:
            return [], state, error
        if state.settings != self._checksum:
            raise Invalid(_OTHER_SETTINGS)
        run = self._run(state, params)
        result = run.update(position_in(state), grads, params, options, error, devices)
        after = state_of(id_in(state), result.end, self._checksum)
        error = error and SavedError.of(result.feedback, error.values.size)
        return in_order(result.updates), after, error

    def session(self, state: RemoteState, error: Callable[[], SavedError] | None = None) -> Session:
        """A separate `Session` for the user. The run treats its calls as another caller's.

        Its checkpoints hold the run's rounding error or, until that has begun, the state's `error`.
        """
        id = id_in(state)
        if run := self._runs.get(id):
            session = run.handle()
        else:
            session = self._client.session(id, worker=self._worker, join=False)
        session.stands_in_for = partial(self._stepping, id)  # A restore replaces the adapter.
        if error and not self._stepping(id) and session.next_step == position_in(state).step:
            session.feedback = error().feedback(session.layout)
        return session

    def load(self, state: RemoteState, like: Tensors, view: str | None) -> Tensors | None:
        """The session's parameters, or None if the run is to start over from the caller's."""
        run = self._runs.get(id_in(state))
        # A view can be read with any state of the session, however old.
        if view and not (run and run.position == position_in(state)):
            return dict(self.session(state).params(view))
        run = self._run(state, like)
        if run.adapter.phase is Phase.LOADED and self._resume is not False:
            # Raise, or an evaluator with a fresh state would get its own template back as the
            # result.
            step = run.adapter.session.next_step
            raise StepConflict(_MOVED_ON.format(0, quoted(id_in(state)), step), step=step)
        return run.load(view)

    def restore(
        self, state: RemoteState, checkpoint: Source
    ) -> tuple[RemoteState, Feedback | None]:
        """The state to go on from, and the rounding error that the checkpoint holds."""
        id, shards = id_in(state), self.settings.get("shards")
        if shards and self._exists(id):  # It keeps its own.
            shards = None
        session = self._client.restore(
            checkpoint, id=id, worker=self._worker, replace=True, shards=shards
        )
        adapter, weights = self._attach(session)
        position = RunPosition(adapter.count(), session.next_step)
        return self._register(Run(adapter, weights, position, is_restored=True)), session.feedback

    def dtype_for(self, params: Tensors) -> np.dtype[Any]:
        """The float type of the session that `init` makes for these."""
        return np.dtype(self.settings.get("dtype") or session_dtype(params.values()))

    def _exists(self, id: str) -> bool:
        with suppress(NotFound):
            self._client.session(id)
            return True
        return False

    def _stepping(self, id: str) -> Session | None:
        """The session that this run's steps go through, once it has begun."""
        run = self._runs.get(id)
        return run.adapter.session if run and run.has_begun else None

    def _open(self, params: Tensors) -> Run:
        shapes = {name: array.shape for name, array in params.items()}
        weights = CallerWeights(Layout(shapes, self.dtype_for(params)))
        weights.given = params
        adapter = self._adapter(weights)
        weights.hold(params)
        weights.given = None
        step = adapter.session.next_step
        calls = adapter.count() if adapter.session.joined or step else 0
        position = RunPosition(calls, ~step if adapter.phase is Phase.UNDECIDED else step)
        return Run(adapter, weights, position)

    def _adapter(self, weights: CallerWeights) -> Adapter:
        create = partial(
            Adapter, self._client, weights, id=self._id, worker=self._worker, resume=self._resume
        )
        try:
            return create(**self.settings)
        except Conflict:
            # A session that was made without an `id` has the default expiry among its settings.
            if self._resume:
                with suppress(Conflict):
                    return create(**_EXPIRY | self.settings)
            raise

    def _run(self, state: RemoteState, params: Tensors | None) -> Run:
        position = position_in(state)
        with self._lock:
            run = self._runs.get(id_in(state))
            if run is None or not (position == run.position or run.has_begun):
                run = self._go_on_from(id_in(state), position)
                self._register(run)
        if params is not None:
            _check_shapes(run.weights.layout, params)
        return run

    def _go_on_from(self, id: str, saved: RunPosition) -> Run:
        """Resume from a saved state, which overrides `resume`.

        The session must still be at that step, since the moments are only on the service.
        """
        session = self._client.session(id, worker=self._worker)
        step = session.next_step
        # Without workers, a state from before the first update can start over, as it has no
        # moments.
        starts_over = not (saved.calls or saved.step == step or session.settings["workers"])
        if not starts_over and saved.session_step != step:
            raise StepConflict(_MOVED_ON.format(saved.session_step, quoted(id), step), step=step)
        adapter, weights = self._attach(session)
        if starts_over:
            adapter.load(Checkpoint(adapter.settings))
        # The parameters that were saved with this state may not be the session's.
        elif saved.is_undecided:
            adapter.distrust_model()
        return Run(adapter, weights, saved)

    def _attach(self, session: Session) -> tuple[Adapter, CallerWeights]:
        weights = CallerWeights(session.layout)
        adapter = Adapter(
            self._client, weights, worker=session.worker, session=session, **self.settings
        )
        weights.hold(weights.named)
        return adapter, weights

    def _register(self, run: Run) -> RemoteState:
        id = run.adapter.session.id
        self._runs[id] = run
        return state_of(id, run.position, self._checksum)


def _check_shapes(layout: Layout, params: Tensors) -> None:
    if isinstance(params, Bundles) and params.bundling.fits(layout):
        return
    shapes = dict(zip(layout.names, layout.shapes, strict=True))
    if shapes != (given := {name: array.shape for name, array in params.items()}):
        name, _ = min(shapes.items() ^ given.items())
        raise Invalid(f"The parameters differ from the session's at {quoted(name)}.")
