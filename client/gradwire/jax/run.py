"""One session's updates, as a function of the optimizer's state."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradwire.adapter import Adapter, Gathered, Gatherer, Phase
from gradwire.jax import results
from gradwire.jax.bundles import Bundles
from gradwire.jax.lossy_state import SavedError
from gradwire.jax.state import RunPosition
from gradwire.jax.weights import CallerWeights
from gradwire.protocol.errors import Conflict, Invalid, StepConflict, quoted, suggestion
from gradwire.session import Document, Session
from gradwire.weights import Tensors

_USED = (
    "This optimizer state has been used already, and a remote one cannot go back. Pass the state "
    "that the latest update returned. In place of optax.MultiSteps, use accumulate=. Under vmap, "
    "give init stacked parameters, so that each member has a session."
)
_NOT_THE_SESSIONS = (
    "These are not the parameters of the session {}, which this caller joined or shares. Take "
    "those with params = optimizer.load(state, params), and change them only by adding the updates."
)


class _NextUpdate(NamedTuple):
    """The update that comes next. It is replaced atomically once that has a result."""

    start: RunPosition
    results: list[results.Result]
    lock: threading.Lock
    """One lock for each update, so that a device that is ahead cannot block the others."""


class _LoadedParams(NamedTuple):
    """Parameters that `load` returned, and a handle on the session at that step."""

    session: Session
    params: Tensors


class Run:
    """Makes a session's updates look like a pure function of the optimizer's state.

    Each state gets one result, however often it is asked for and wherever a call is interrupted.
    `Adapter` decides whose weights count. This class tells it what the caller's arguments show.
    """

    def __init__(
        self,
        adapter: Adapter,
        weights: CallerWeights,
        start: RunPosition,
        is_restored: bool = False,
    ) -> None:
        self.adapter, self.weights = adapter, weights
        self._note_bounds(adapter.session.settings)
        self._is_restored = is_restored
        self._gatherer = Gatherer(weights.layout)
        self._next = _NextUpdate(start, [], threading.Lock())
        self._begun: _NextUpdate | None = None
        self._loaded: _LoadedParams | None = None
        self._position_session = adapter.session
        """The `Session` object whose steps `position` counts. An upload replaces the adapter's."""

    @property
    def position(self) -> RunPosition:
        return self._next.start

    @property
    def has_begun(self) -> bool:
        """Whether it is too late for a saved state to replace this run."""
        return self._is_restored or self.adapter.has_stepped or bool(self._next.results)

    def handle(self) -> Session:
        """A `Session` for the user's own calls."""
        return self.adapter.handle(lambda _, info: self._note_bounds(info))

    def load(self, view: str | None) -> Tensors | None:
        """The session's parameters, or None if the run is to start over from the caller's."""
        adapter = self.adapter
        is_refused = adapter.phase is Phase.UNDECIDED and adapter.resume is False
        if is_refused or adapter.phase is Phase.LOADED:
            return None
        if adapter.mismatch:
            raise adapter.mismatch
        session = adapter.handle()
        params: Tensors = session.params(view)
        if view is None:
            self._loaded = _LoadedParams(session, params)
        return params

    def update(
        self,
        start: RunPosition,
        grads: Bundles,
        params: Bundles | None,
        options: Tensors,
        error: SavedError | None,
        devices: int,
    ) -> results.Result:
        """The result for the state at `start`. `devices` is how many may make this same call."""
        gradient, pending = self._gather(grads), self._next
        if start == pending.start:
            with pending.lock:
                if pending is self._next:
                    try:
                        self.weights.given = params
                        if error and not self.has_begun:
                            self._resume_error(start, error)
                        return self._advance(pending, gradient, grads, options, devices)
                    finally:
                        if pending is self._next:  # Else a faster device may have set it.
                            self.weights.given = None
        for result in reversed(self._next.results):
            if result.answers(start, gradient, options):
                if (
                    devices == 1
                    and params is not None
                    and not self._gives_expected_params(params, result)
                ):
                    break
                result.devices_to_come -= 1
                return result
        raise StepConflict(_USED, step=self.position.session_step)

    def _note_bounds(self, info: Document) -> None:
        self.weights.is_bounded = bool(info.get("bounds"))

    def _resume_error(self, start: RunPosition, error: SavedError) -> None:
        """Take a saved state's rounding error. An upload of other parameters drops it again."""
        session = self.adapter.session
        if session.next_step == start.step:
            session.feedback = error.feedback(session.layout)

    def _advance(
        self,
        pending: _NextUpdate,
        gradient: Gathered,
        grads: Bundles,
        options: Tensors,
        devices: int,
    ) -> results.Result:
        adapter, weights = self.adapter, self.weights
        params = weights.given
        like = grads if params is None else params
        if params is not None and not grads.bundling.fits(weights.layout):
            like = {name: params[name] for name in grads}
        is_sent = self._finish_interrupted(pending)
        if self._loaded:
            self._follow_load(self._loaded, is_sent)
        if not is_sent and self._prepare(pending):
            weights.expect(like)
            fields: Mapping[str, Any] = options
            adapter.step(gradient, **fields)
            is_sent = True
        end = RunPosition(self._calls_after(pending.start, is_sent), adapter.session.next_step)
        updates, held = weights.updates(like)
        result = results.Result(
            pending.start, gradient, options, updates, end, adapter.session.feedback, devices - 1
        )
        following = _NextUpdate(end, results.keep(pending.results, result), threading.Lock())
        # Ctrl-C cannot split these assignments, since no call comes between them.
        weights.held, weights.deltas, weights.given = held, None, None
        self._position_session, self._loaded, self._next = adapter.session, None, following
        return result

    def _finish_interrupted(self, pending: _NextUpdate) -> bool:
        """Finish an interrupted call with this state.

        Returns whether it had sent its gradient, which then counts in place of the present one.
        """
        session = self.adapter.session
        if self._begun is not pending:
            session.report()  # The caller has this state, so it had the previous result.
            self._begun = pending
        if not session.is_settled:
            session.finish(self.weights)
        return not session.is_settled

    def _follow_load(self, loaded: _LoadedParams, is_sent: bool) -> None:
        """Work out from this update's parameters whether the caller took those from `load`.

        `load` itself cannot know, since the caller may only have looked at them.
        """
        adapter, weights = self.adapter, self.weights
        is_open = adapter.phase in (Phase.UNDECIDED, Phase.JOINED)
        has_moved = loaded.session.stamp != adapter.session.stamp
        if weights.given is None:
            if has_moved and not is_sent and (self.has_begun or weights.match(weights.named)):
                raise Invalid(
                    "Give this update `params`, which show whether you took those that load "
                    "returned."
                )
            is_taken = is_open or not is_sent
        else:
            # Without workers, the caller may also have taken them and then changed them.
            may_have_changed = not (is_sent or adapter.is_shared or weights.are_intact())
            is_taken = may_have_changed or weights.match(loaded.params)
        if is_taken:
            if not is_sent and (is_open or has_moved):
                adapter.adopt(loaded.session, loaded.params)
            weights.hold(loaded.params)
        self._loaded = None

    def _prepare(self, pending: _NextUpdate) -> bool:
        """Call `Adapter.prepare`. Returns False if the gradient is of the wrong weights.

        It is then not sent, and this call's updates bring the caller to the session's weights.
        """
        adapter, weights, is_first = self.adapter, self.weights, not pending.results
        if adapter.phase is Phase.FOLLOWING and not is_first and weights.are_intact():
            return True
        if adapter.phase in (Phase.UNDECIDED, Phase.LOADED):
            weights.hold(weights.read())
        elif is_first and weights.match(weights.named):
            weights.hold(weights.named)
        elif adapter.is_shared or adapter.phase is Phase.JOINED:
            # `prepare` must not see other weights: it would overwrite them, or upload them to the
            # team.
            is_joining = is_first and not pending.start.is_undecided
            if is_joining or not weights.are_intact():
                raise Conflict(_NOT_THE_SESSIONS.format(quoted(adapter.session.id)))
        is_ready = adapter.prepare()
        weights.hold(weights.read())
        is_resuming = adapter.resume and pending.start.is_undecided and pending.start.calls
        if is_resuming and not weights.match(weights.named):
            # These updates jump to the session's weights. If a chain scales them, the result must
            # not be uploaded as the caller's own change.
            adapter.distrust_model()
            return False
        return is_ready

    def _calls_after(self, start: RunPosition, is_sent: bool) -> int:
        """The state's `calls` after this update."""
        adapter = self.adapter
        session, reply = adapter.session, adapter.session.last
        if not start.is_undecided:
            if not adapter.is_shared:
                return start.calls + is_sent
            if is_sent and reply and reply.applied and session is self._position_session:
                return start.calls + session.next_step - start.step
        return adapter.count()  # Another worker may have restored the session.

    def _gives_expected_params(self, params: Tensors, result: results.Result) -> bool:
        """Whether `params` plus that result's updates are what the caller should now hold."""
        moved = {name: array + result.updates.get(name, 0) for name, array in params.items()}
        return self.weights.are_expected(moved)

    def _gather(self, grads: Bundles) -> Gathered:
        layout = self.weights.layout
        if layout.size and grads.bundling.fits(layout):
            return grads.gathered(layout)
        for name in grads.keys() - layout.index.keys():
            raise Invalid(f"There is no tensor {quoted(name)}; {suggestion(name, layout.names)}")
        return self._gatherer.gather(list(map(grads.get, layout.names)))
