"""Keeps the caller's parameters and the session in step, through any failure or interruption."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

from gradwire.protocol import media
from gradwire.protocol.errors import Conflict, Refused
from gradwire.protocol.layout import Array, Layout, Packed
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.query import escape
from gradwire.stepping.receivers import InPlace, Receiver
from gradwire.stepping.replies import StepReply, read_tensors
from gradwire.stepping.sender import Position, Sender, Step
from gradwire.transport.effects import Operation
from gradwire.transport.link import Link
from gradwire.transport.messages import Request

_DISPLACED = "An interrupted step was finished in this one's place; these are its deltas."


class Stepper:
    def __init__(
        self, link: Link, path: str, layout: Layout, sender: Sender, position: Position
    ) -> None:
        self._link = link
        self._path = path
        self._layout = layout
        self._sender = sender
        self.position = position
        self.last: StepReply | None = None
        self.adrift = False
        """Whether the caller may hold other parameters than the service, as after attaching."""
        self.holds_a_view = False
        """Whether the arrays that it updates may hold another point, such as an average."""
        self._interrupted: Step | None = None
        self._unreported: Gathered | None = None
        """A gradient whose call was interrupted only once its deltas were in the parameters."""
        self._has_seen_params = False
        self._busy = False

    def advance(
        self, gradient: Gathered, options: str, hessian: Array | None, receiver: Receiver
    ) -> Operation[StepReply]:
        """Send a gradient exactly once, and give what comes back to `receiver`."""
        if self._busy:
            raise Conflict(
                "This session is in the middle of another step. Wait for it, "
                "or give each thread or task a session of its own."
            )
        try:
            self._busy = True
            done, self._unreported = self._unreported, None
            if done and self.last and gradient.same_as(done):
                return self.last
            if (self._interrupted or self.adrift) and (
                reply := (yield from self._catch_up(gradient, receiver))
            ):
                return reply
            step = self._sender.prepare(self.position, gradient, options, hessian)
            return (yield from self._finish(step, receiver))
        finally:
            self._busy = False

    def settle(self, receiver: Receiver) -> Operation[StepReply | None]:
        """Finish the step whose outcome is unknown, if there is one and the service takes it."""
        if (step := self._interrupted) is None or step.position is not self.position:
            return None
        try:
            return (yield from self._finish(step, receiver))
        except Refused as error:
            if error.status in (413, 422):  # The fault was that gradient's, and it did nothing.
                return None
            raise

    def read(self, receiver: Receiver, view: str | None, adopt: bool) -> Operation[None]:
        """Give `receiver` the service's parameters. With `adopt`, steps go on from them."""
        position, packed = yield from self._fetch(view)
        if adopt:
            self.move(position, receiver.writes(packed, True))
            return
        deque(receiver.writes(packed, True), 0)
        if view is None:
            self._has_seen_params = self._interrupted is not None
            if self.adrift:
                self.position = position

    def move(self, position: Position, writes: Iterable[Any] = ()) -> None:
        """Change the caller's arrays and the position together, in one call that nothing splits."""
        deque(chain(writes, map(setattr, (self,), ("position",), (position,))), 0)
        self._interrupted = self._unreported = None
        self.adrift = self.holds_a_view = self._has_seen_params = False

    def _catch_up(self, gradient: Gathered, receiver: Receiver) -> Operation[StepReply | None]:
        """Put the caller right before a new step. Gives a reply if that is the end of the call."""
        gradient.detach()  # It may be a view of the parameters.
        earlier, in_place = self._interrupted, isinstance(receiver, InPlace)
        if self.adrift and in_place:
            yield from self.read(receiver, None, adopt=True)
        if earlier is None or (reply := (yield from self.settle(receiver))) is None:
            return None
        if gradient.same_as(earlier.gradient):
            return reply
        if in_place:
            return None
        # The sum of two steps' deltas would round otherwise than adding one after the other.
        self.last = reply._replace(applied=False, reason=_DISPLACED)
        return self.last

    def _finish(self, step: Step, receiver: Receiver) -> Operation[StepReply]:
        try:
            answer, packed = yield from self._link.resend(
                partial(self._sender.send, step, receiver)
            )
            fields = media.from_headers(answer.headers)
            reply = StepReply.of(fields)
            position = Position(
                reply.step, fields["stamp"], self._sender.carry_after(step, reply, self.last)
            )
            if self._has_seen_params or (self.holds_a_view and isinstance(receiver, InPlace)):
                # These deltas may not be for the parameters that the caller holds.
                latest, packed = yield from self._fetch(None)
                position = latest._replace(carry=position.carry)
                reply = reply._replace(step=latest.step, replaced=True)
            self.last = reply
            self.move(position, receiver.writes(packed, reply.replaced))
        except BaseException as error:
            if _was_refused(step, error):
                self._interrupted, self._has_seen_params = None, False
                raise
            step.gradient.detach()
            if step.position is self.position or not isinstance(receiver, InPlace):
                self.position, self._interrupted = step.position, step
            else:
                self._unreported = step.gradient
            raise
        return reply

    def _fetch(self, view: str | None) -> Operation[tuple[Position, Packed]]:
        path = f"{self._path}/params" + ("" if view is None else f"?view={escape(view)}")
        accept = media.RAW if self._sender.ordered else media.SAFETENSORS
        reply = yield from self._link.fetch(Request("GET", path, {"Accept": accept}))
        fields = media.from_headers(reply.headers)
        position = Position(fields["step"], fields["stamp"], self.position.carry)
        return position, read_tensors(self._layout, reply)


def _was_refused(step: Step, error: BaseException) -> bool:
    """Whether the step surely did nothing. A refusal at the door says nothing of earlier tries."""
    if not isinstance(error, Refused):
        return False
    return step.attempts <= 1 or not ("from_proxy" in error.facts or error.status in (401, 403))
