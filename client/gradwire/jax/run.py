"""One session's updates, as a function of the optimizer's state."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradwire.adapter import Adapter, Gathered, Gatherer, Phase
from gradwire.jax import results
from gradwire.jax.state import Position
from gradwire.jax.weights import CallerWeights
from gradwire.protocol.errors import Conflict, Invalid, StepConflict, quoted, suggestion
from gradwire.session import Session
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


class _Turn(NamedTuple):
    """The update that comes next. It is replaced whole once that has a result."""

    start: Position
    results: list[results.Result]
    lock: threading.Lock
    """Each turn has its own, so that a device that is ahead cannot keep the others waiting."""


class _Loaded(NamedTuple):
    """Parameters that `load` returned, and the session as it then was."""

    session: Session
    params: Tensors


class Run:
    """Gives each state one result, however often it is asked for and wherever a call is cut short.

    `Adapter` decides whose weights count. This tells it what the caller's arguments show.
    """

    def __init__(
        self, adapter: Adapter, weights: CallerWeights, start: Position, is_restored: bool = False
    ) -> None:
        self.adapter, self.weights = adapter, weights
        self._is_restored = is_restored
        self._gatherer = Gatherer(weights.layout)
        self._turn = _Turn(start, [], threading.Lock())
        self._begun: _Turn | None = None
        self._loaded: _Loaded | None = None
        self._position_session = adapter.session
        """The handle in whose steps `position` is counted."""

    @property
    def position(self) -> Position:
        return self._turn.start

    @property
    def has_begun(self) -> bool:
        """Whether it is too late for a saved state to take this run's place."""
        return self._is_restored or self.adapter.has_stepped or bool(self._turn.results)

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
            self._loaded = _Loaded(session, params)
        return params

    def update(
        self,
        start: Position,
        grads: Tensors,
        params: Tensors | None,
        options: Tensors,
        devices: int,
    ) -> results.Result:
        """`devices` is how many may be making this same call."""
        gradient, turn = self._gather(grads), self._turn
        if start == turn.start:
            with turn.lock:
                if turn is self._turn:
                    try:
                        self.weights.given = params
                        return self._advance(turn, gradient, grads, options, devices)
                    finally:
                        if turn is self._turn:  # Otherwise another device may be further on.
                            self.weights.given = None
        for result in reversed(self._turn.results):
            if result.answers(start, gradient, options):
                if devices == 1 and params is not None and not self._adds_up(params, result):
                    break
                result.devices_to_come -= 1
                return result
        raise StepConflict(_USED, step=self.position.session_step)

    def _advance(
        self, turn: _Turn, gradient: Gathered, grads: Tensors, options: Tensors, devices: int
    ) -> results.Result:
        adapter, weights = self.adapter, self.weights
        params = weights.given
        like = grads if params is None else {name: params[name] for name in grads}
        is_sent = self._finish_interrupted(turn)
        if self._loaded:
            self._follow_load(self._loaded, is_sent)
        if not is_sent and self._prepare(turn):
            weights.expect(like)
            fields: Mapping[str, Any] = options
            adapter.step(gradient, **fields)
            is_sent = True
        end = Position(self._calls_after(turn.start, is_sent), adapter.session.next_step)
        updates, held = weights.updates(like)
        result = results.Result(turn.start, gradient, options, updates, end, devices - 1)
        following = _Turn(end, results.keep(turn.results, result), threading.Lock())
        # No call comes between these assignments, so neither can Ctrl-C.
        weights.held, weights.deltas, weights.given = held, None, None
        self._position_session, self._loaded, self._turn = adapter.session, None, following
        return result

    def _finish_interrupted(self, turn: _Turn) -> bool:
        """Whether an earlier call with this state sent its gradient, which then stands for ours."""
        session = self.adapter.session
        if self._begun is not turn:
            session.report()  # The caller has this state, so it had the previous result.
            self._begun = turn
        if not session.is_settled:
            session.finish(self.weights)
        return not session.is_settled

    def _follow_load(self, loaded: _Loaded, is_sent: bool) -> None:
        """`load` cannot know whether its result is only looked at. The next parameters show it."""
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
            # A caller that is alone may also have taken them and made a change of its own.
            may_have_changed = not (is_sent or adapter.is_shared or weights.are_intact())
            is_taken = may_have_changed or weights.match(loaded.params)
        if is_taken:
            if not is_sent and (is_open or has_moved):
                adapter.adopt(loaded.session, loaded.params)
            weights.hold(loaded.params)
        self._loaded = None

    def _prepare(self, turn: _Turn) -> bool:
        """False if the caller is to get the session's weights, and its gradient is of others."""
        adapter, weights, is_first = self.adapter, self.weights, not turn.results
        if adapter.phase is Phase.FOLLOWING and not is_first and weights.are_intact():
            return True
        if adapter.phase in (Phase.UNDECIDED, Phase.LOADED):
            weights.hold(weights.read())
        elif is_first and weights.match(weights.named):
            weights.hold(weights.named)
        elif adapter.is_shared or adapter.phase is Phase.JOINED:
            # `prepare` would write the session's weights into the model, or upload a worker's.
            is_joining = is_first and not turn.start.is_undecided
            if is_joining or not weights.are_intact():
                raise Conflict(_NOT_THE_SESSIONS.format(quoted(adapter.session.id)))
        is_ready = adapter.prepare()
        weights.hold(weights.read())
        is_resuming = adapter.resume and turn.start.is_undecided and turn.start.calls
        if is_resuming and not weights.match(weights.named):
            # A chain that scaled this jump would otherwise upload the result as its own change.
            adapter.distrust_model()
            return False
        return is_ready

    def _calls_after(self, start: Position, is_sent: bool) -> int:
        adapter = self.adapter
        session, reply = adapter.session, adapter.session.last
        if not start.is_undecided:
            if not adapter.is_shared:
                return start.calls + is_sent
            if is_sent and reply and reply.applied and session is self._position_session:
                return start.calls + session.next_step - start.step
        return adapter.count()  # Another worker may have restored the session.

    def _adds_up(self, params: Tensors, result: results.Result) -> bool:
        """Whether these parameters and that result's updates make what the caller should hold."""
        moved = {name: array + result.updates.get(name, 0) for name, array in params.items()}
        return self.weights.are_expected(moved)

    def _gather(self, grads: Tensors) -> Gathered:
        layout = self.weights.layout
        for name in grads.keys() - layout.index.keys():
            raise Invalid(f"There is no tensor {quoted(name)}; {suggestion(name, layout.names)}")
        return self._gatherer.gather(list(map(grads.get, layout.names)))
