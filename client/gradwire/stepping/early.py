"""A step whose parts go up while its gradient is still being computed."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.errors import Refused
from gradwire.protocol.layout import Array, Selection
from gradwire.protocol.spans import Spans
from gradwire.stepping.bodies import RawBody
from gradwire.stepping.chooser import Cut
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.parts import PartsAttempt, ReplyAndTensors, Route
from gradwire.stepping.prepared import Position, PreparedStep
from gradwire.transport.effects import BlockingCall, Operation
from gradwire.transport.messages import Batches, Withdrawn
from gradwire.transport.tasks import Task

_PATIENCE_SECONDS = 300  # A step that has not come by then finds its parts sent afresh.
_SHORTEST_REST, _LONGEST_REST = 4, 1024
_COMPARED_AT_ONCE = 1 << 16


class EarlyStep:
    """A guess at the next step. A thread sends each part once its tensors have been offered.

    Nothing is committed unless the real step has the same position and the same bits. That step
    then takes the transfer over from the thread, wherever it has got to.
    """

    def __init__(
        self, route: Route, position: Position, gradient: Gathered, query: str, cut: Cut
    ) -> None:
        """`gradient` is one piece, to be filled in. `query` has the options that are expected."""
        self._route, self._position, self._query = route, position, query
        self._selection, (self._values,) = gradient.selection, gradient.pieces
        self._spans = _spans_of(gradient.selection)
        self._process = os.getpid()
        # Enter the lock itself. A condition's `with` is Python code, so Ctrl-C can leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._offered = Spans()
        self._step: PreparedStep | None = None
        self._is_cancelled = False
        self._task: Task[ReplyAndTensors] | None = None
        self.body: RawBody = route.format.body(gradient, position.carry)
        results = buffers.empty(self._selection.size, self._values.dtype)
        self.attempt = PartsAttempt(route, position.step, self.body, results, cut)
        self._thread = threading.Thread(target=self._send, name="gradwire-early", daemon=True)
        self._thread.start()

    def offer(self, place: int, array: Array) -> None:
        """Copy the gradient of the tensor at this place in the layout. The first offer stands."""
        if self._is_inherited:
            return
        start, stop = self._spans.get(place, (0, 0))
        with self._lock:
            is_awaited = not (self._step or self._is_cancelled) and array.size == stop - start
            if is_awaited and self._offered.missing(start, stop):
                with np.errstate(all="ignore"):
                    self._values[start:stop].reshape(array.shape)[...] = array
                self._offered.add(start, stop)
                self._changed.notify_all()

    def cancel(self) -> None:
        if self._is_inherited:
            return
        with self._lock:
            self._is_cancelled = True
            self._changed.notify_all()

    def wait_until_ended(self) -> None:
        """After `cancel`. A part that came later would displace the caller's next upload."""
        self._thread.join(self._route.link.timeout)

    def matches(self, step: PreparedStep, route: Route) -> bool:
        """Whether this step's gradient is what was offered. The rest is taken from it."""
        position, gradient = step.position, step.gradient
        is_same_place = (
            position[:2] == self._position[:2] and position.carry is self._position.carry
        )
        if not (is_same_place and route is self._route and step.raw):
            return False
        if self._is_inherited or not gradient.selection.same_as(self._selection):
            return False
        with self._lock:
            if self._is_cancelled:
                return False
            gaps = self._offered.missing(0, len(self._values))
            for start, stop in gaps:
                np.concatenate(gradient.span(start, stop), out=self._values[start:stop])
        return _has_bits_of(self._values, gradient)

    def take_over(self, step: PreparedStep) -> Operation[ReplyAndTensors | None]:
        """Commit a step that `matches`. None means that it must be sent in the usual way."""
        try:
            with self._lock:
                self._step = step
                self._changed.notify_all()
            yield BlockingCall(self._thread.join)
            assert self._task
            if self._task.is_abandoned:
                return None
            with suppress(Withdrawn, Refused):  # A refusal may be of the options that were guessed.
                return (yield from self._task.finish())
            return None
        finally:
            self.cancel()

    def part_query(self, start: int, stop: int) -> str:
        self._wait_until(lambda: self._step or not self._offered.missing(start, stop))
        return self._query

    def commit_query(self) -> str:
        self._wait_until(lambda: self._step)
        assert self._step
        return self._step.query

    def count_attempt(self) -> Batches:
        assert self._step
        return self._step.count_attempt()

    @property
    def _is_inherited(self) -> bool:
        """A forked child lacks the thread, which may hold the lock, and must not use its socket."""
        return self._process != os.getpid()

    def _wait_until(self, is_ready: Callable[[], object]) -> None:
        with self._lock:
            has_come = self._changed.wait_for(
                lambda: self._is_cancelled or is_ready(), _PATIENCE_SECONDS
            )
            if self._is_cancelled or not has_come:
                raise Withdrawn

    def _send(self) -> None:
        self._task = task = Task(self.attempt.run(self, 1.0, last_first=True))
        while task.effect and not self._step:
            task.block_once()
        # Without a step to report it to, an error only tells `matches` that this one is useless.
        with self._lock:
            self._is_cancelled |= task.has_failed and not self._step
            if self._is_cancelled:
                task.abandon()


class Backoff:
    """Rests after a wasted early step, for longer each time, so that little traffic is doubled."""

    def __init__(self) -> None:
        self._next_rest: float = _SHORTEST_REST
        self._steps_to_rest = 0

    @property
    def is_resting(self) -> bool:
        return self._steps_to_rest > 0

    def note_step(self) -> None:
        self._steps_to_rest = max(0, self._steps_to_rest - 1)

    def note_use(self) -> None:
        self._next_rest = max(_SHORTEST_REST, 0.9 * self._next_rest)

    def note_waste(self) -> None:
        self._steps_to_rest = round(self._next_rest)
        self._next_rest = min(2 * self._next_rest, _LONGEST_REST)


def _spans_of(selection: Selection) -> dict[int, tuple[int, int]]:
    stops = (selection.starts + selection.sizes).tolist()
    spans = zip(selection.starts.tolist(), stops, strict=True)
    return dict(zip(selection.tensors.tolist(), spans, strict=True))


def _has_bits_of(values: Array, gradient: Gathered) -> bool:
    bits = np.dtype(f"u{values.itemsize}")
    for first, piece in zip(gradient.starts, gradient.pieces, strict=True):
        for start in range(0, len(piece), _COMPARED_AT_ONCE):
            theirs = piece[start : start + _COMPARED_AT_ONCE]
            own = values[first + start : first + start + len(theirs)]
            if not np.array_equal(own.view(bits), theirs.view(bits)):
                return False
    return True
