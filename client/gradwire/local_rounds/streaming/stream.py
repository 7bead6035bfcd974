"""Sends each fragment at its turn, and merges the result a fixed number of local steps later."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import NamedTuple, SupportsFloat

from gradwire.adapter import Adapter, Gathered, Phase
from gradwire.local_rounds.outer_step import OuterStep
from gradwire.local_rounds.streaming.merging import Anchors, StreamStart
from gradwire.local_rounds.streaming.plan import Plan
from gradwire.local_rounds.streaming.saved import SavedStream
from gradwire.local_rounds.streaming.task import Task
from gradwire.stepping.options import number
from gradwire.stepping.replies import StepReply
from gradwire.worker import count_in

_OTHER_FRAGMENTS = (
    "Another worker of the session %s sent other tensors than this one in the same round, so each "
    "counted as zero for the other's. Give all workers the same fragments."
)
_log = logging.getLogger("gradwire")


class Answer(NamedTuple):
    reply: StepReply
    next_turn: int
    """The turn that follows. A worker that was late skips to its team's."""


class Exchange(NamedTuple):
    """A fragment that has been sent, or is about to be, and is not merged yet."""

    task: Task[Answer]
    places: range
    anchors: Anchors
    sent_at: int = 0
    """The session's step that it was sent with."""
    gap: int = 0
    """The local steps that led to its turn. It is 0 if `sync` sent it."""


class Progress(NamedTuple):
    """Where a stream is. It is replaced in one assignment, so Ctrl-C finds it consistent."""

    turn: int = 0
    """The next to begin."""
    steps: int = 0
    """Local steps since the previous turn."""
    exchange: Exchange | None = None
    is_step_counted: bool = False
    """Whether a call of `step` has been counted, and has not returned."""
    left_to_sync: int | None = None
    """During a `sync`, the number of fragments that it has yet to send."""
    unreported: StepReply | None = None
    """The reply that the current call has merged."""


class Stream:
    """Syncs a model one fragment at a time, with at most one exchange under way.

    The model changes only in the caller's thread, at local steps that the plan fixes, so the
    network's timing never changes the result. The background thread has the adapter to itself
    until its exchange is answered. An interrupted call is finished by the next one.
    """

    def __init__(
        self, plan: Plan, adapter: Adapter, start: StreamStart, outer_step: OuterStep
    ) -> None:
        self.plan, self.progress = plan, Progress()
        self._adapter, self._start, self._outer_step = adapter, start, outer_step
        self._fragments = plan.split(start.layout.sizes.tolist())
        workers = adapter.session.settings["workers"]
        self._takes_sessions_turn = not workers or workers["mode"] in ("sync", "population")
        """Whether all callers send the same fragment at once, so that updates count the turns."""
        self._is_turn_checked = self._has_warned = False
        if self._takes_sessions_turn and adapter.phase is not Phase.UNDECIDED:
            self.progress = Progress(turn=count_in(adapter.session.settings))

    @property
    def local_step(self) -> int:
        now = self.progress
        return self.plan.steps_before(now.turn) + now.steps - now.is_step_counted

    def step(self, weight: SupportsFloat | None, loss: SupportsFloat | None) -> StepReply | None:
        """Count a local step, and send and merge what is due. Then set `progress` to `reported`."""
        now, plan = self.progress, self.plan
        if not now.is_step_counted:
            self.progress = now._replace(steps=now.steps + 1, is_step_counted=True)
        while True:
            now = self.progress
            if now.exchange and now.steps >= plan.delay:
                self.merge()
            elif now.exchange:
                now.exchange.task.start()
                return now.unreported
            elif now.steps >= (gap := plan.gap(now.turn)):
                self._begin_exchange(weight, loss, gap)
            else:
                return now.unreported

    def sync(self, weight: SupportsFloat | None, loss: SupportsFloat | None) -> StepReply:
        """Exchange every fragment now. Then set `progress` to `reported`."""
        self.merge()
        if self.progress.left_to_sync is None:
            self.progress = self.progress._replace(left_to_sync=self.plan.fragments)
        while self.progress.left_to_sync:
            self._begin_exchange(weight, loss, gap=0)
            self.merge()
        self._start.model.refresh()
        self._start.copy_into_model()
        assert self.progress.unreported
        return self.progress.unreported

    def reported(self) -> Progress:
        """The progress for when the current call has returned to the user."""
        now = self.progress
        return Progress(now.turn, now.steps, now.exchange)

    def merge(self) -> None:
        """Wait for the exchange, if there is one, and put its result in the model."""
        if not (exchange := self.progress.exchange):
            return
        start, (reply, turn) = self._start, self._answer(exchange)
        # As in a whole round, the training is dropped if the session did not go on from it.
        if start.is_void or (reply.replaced and not reply.applied):
            start.model.refresh()
            writes = start.copies_into_model()
        else:
            start.model.refresh(exchange.anchors)
            writes = start.merges(exchange.places, exchange.anchors, self.plan.mix)
        after = self.progress._replace(turn=turn, exchange=None, unreported=reply)
        deque(chain(writes, map(setattr, (self,), ("progress",), (after,))), 0)

    def wait(self) -> None:
        """Wait until the background thread is idle. An error of its is kept for the merge."""
        if exchange := self.progress.exchange:
            exchange.task.wait()

    def settle(self) -> None:
        """Wait until the exchange is answered, without merging it. This raises its error."""
        if exchange := self.progress.exchange:
            self._answer(exchange)

    def after_exchange(self, call: Callable[[], None]) -> None:
        """Have the background thread make this call, if its exchange is still under way."""
        if exchange := self.progress.exchange:
            exchange.task.then = call

    def drop(self) -> None:
        """Forget the exchange and any unfinished call, as the model's weights will be replaced."""
        self.wait()
        now = self.progress
        self._is_turn_checked = False
        self._start.is_void |= now.exchange is not None  # Until then, the model is out of step.
        self.progress = Progress(now.turn, now.steps - now.is_step_counted)

    def align(self) -> None:
        """Take the session's turn, if this caller shares one."""
        if self._takes_sessions_turn and not self.progress.exchange:
            self.progress = self.progress._replace(turn=self._adapter.count())

    def rounds_in(self, count: int) -> int:
        """The whole rounds in so many updates, without those of an unfinished `sync`."""
        fragments, left = self.plan.fragments, self.progress.left_to_sync
        return max(count - (0 if left is None else fragments - left), 0) // fragments

    def saved(self) -> SavedStream:
        now, names = self.progress, self._start.layout.names
        saved = SavedStream(
            *(self.plan.fragments, now.turn, now.steps),
            *(now.is_step_counted, now.left_to_sync, now.unreported),
        )
        if exchange := now.exchange:
            saved.unmerged = self._answer(exchange).reply
            saved.anchors = {names[place]: anchor for place, anchor in exchange.anchors.items()}
        return saved

    def resume(self, saved: SavedStream, count: int) -> None:
        """Go on from a state whose session had made `count` updates."""
        turn, exchange = count if self._takes_sessions_turn else saved.turn, None
        if reply := saved.unmerged:
            index = self._start.layout.index
            anchors = {index[name]: anchor for name, anchor in saved.anchors.items()}
            places = self._fragments[(saved.turn - 1) % saved.fragments]
            exchange = Exchange(Task(partial(Answer, reply, turn)), places, anchors)
        self.progress = Progress(
            saved.turn if exchange else turn,
            saved.steps,
            exchange,
            saved.is_step_counted,
            saved.left_to_sync,
            saved.unreported,
        )

    def _begin_exchange(
        self, weight: SupportsFloat | None, loss: SupportsFloat | None, gap: int
    ) -> None:
        # The thread must not read these later: the caller may change a tensor in place.
        weight, loss = _plain("weight", weight), _plain("loss", loss)
        adapter, start = self._adapter, self._start
        if not self._is_turn_checked:
            self._prepare_first_turn()
        elif not self._fragment():
            self._outer_step.prepare(is_new_round=True)
        now, places = self.progress, self._fragments[self._fragment()]
        start.model.refresh(places)
        difference, anchors = self._outer_step.difference(weight, places), start.anchors_of(places)
        task = Task(partial(self._exchange, difference, anchors, now.turn, weight, loss))
        self.progress = now._replace(
            turn=now.turn + 1,
            steps=now.steps - gap,
            exchange=Exchange(task, places, anchors, adapter.session.next_step, gap),
            left_to_sync=None if gap or now.left_to_sync is None else now.left_to_sync - 1,
        )

    def _prepare_first_turn(self) -> None:
        """This may upload a loaded state, or take the session's weights, and so change the turn."""
        adapter = self._adapter
        self._start.model.refresh()
        if not adapter.session.is_settled:  # An exchange failed, and so did the pull after it.
            adapter.settle()
            adapter.session.report()
        self._outer_step.prepare(is_new_round=True)
        self.align()
        self._is_turn_checked = True

    def _exchange(
        self,
        difference: Gathered,
        anchors: Anchors,
        turn: int,
        weight: float | None,
        loss: float | None,
    ) -> Answer:
        """Runs on the background thread. If it fails, calling it again sends nothing twice."""
        session = self._adapter.session
        sent_at, own = session.next_step, self._fragments[turn % self.plan.fragments]
        with self._start.holding_back(anchors):
            reply = self._outer_step.send(difference, weight, loss)
        is_usual = reply.applied and not reply.replaced and reply.step == sent_at + 1
        if is_usual and len(anchors) > len(own) and not self._has_warned:
            self._has_warned = True
            _log.warning(_OTHER_FRAGMENTS, session.id)
        turn = count_in(session.info()) if self._takes_sessions_turn and not is_usual else turn + 1
        session.report()
        return Answer(reply, turn)

    def _answer(self, exchange: Exchange) -> Answer:
        """Wait for the answer. If there is an error instead, the next call tries again."""
        exchange.task.wait()  # An error here, as from a signal's handler, is not the exchange's.
        try:
            return exchange.task.result()
        except Exception:
            now, session = self.progress, self._adapter.session
            if not session.is_settled:  # It may have been applied, so the same must be sent again.
                again = exchange._replace(task=Task(exchange.task.call))
                self.progress = now._replace(exchange=again)
                raise
            # It was refused. Go back to its turn, for the difference that the model has by then.
            self._start.is_void |= session.next_step != exchange.sent_at
            self.progress = now._replace(
                turn=now.turn - 1,
                steps=now.steps + exchange.gap,
                exchange=None,
                left_to_sync=None if now.left_to_sync is None else now.left_to_sync + 1,
            )
            raise

    def _fragment(self) -> int:
        return self.progress.turn % self.plan.fragments


def _plain(name: str, value: SupportsFloat | None) -> float | None:
    return None if value is None else float(number(name, value))
