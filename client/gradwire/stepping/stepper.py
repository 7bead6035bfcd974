"""Keeps the caller's parameters and the session in step, through any failure or interruption.

Python handles Ctrl-C only as a function starts, after a call, and at the end of a loop's body. So
code that makes no call, or whose work is one call into C, cannot be cut in two. Comments mark the
places that rely on this.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from gradwire.protocol import media
from gradwire.protocol.errors import Conflict, Refused
from gradwire.protocol.layout import Array, Layout, Packed
from gradwire.stepping.bodies import read_tensors
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.holding import SURE, UNSURE, Holding, given
from gradwire.stepping.options import escape
from gradwire.stepping.receivers import Handout, InPlace, Receiver
from gradwire.stepping.replies import ParamsReplaced, StepReply
from gradwire.stepping.sender import Position, Sender, Step
from gradwire.transport.effects import Operation
from gradwire.transport.link import Link
from gradwire.transport.messages import Request

_BUSY = (
    "This session is in the middle of another step. Wait for it, "
    "or give each thread or task a session of its own."
)
_ABANDONED = "The parameters were loaded during this step, which counted once or not at all."
_DISPLACED = "An interrupted step was finished in this one's place; these are its deltas."
_ELSEWHERE = (
    "This gradient was computed at other parameters than the session's, which have now replaced "
    "them. Compute the next one there."
)


class Standing(NamedTuple):
    """Where a caller stands. It is replaced whole, together with any change to its arrays."""

    position: Position
    last: StepReply | None
    holding: Holding
    unanswered: Step | None = None
    """A step that the service may have applied, and whose result the caller does not have."""
    unreported: Gathered | None = None
    """A gradient whose result is in the caller's arrays, though its call has not returned."""


class _Result(NamedTuple):
    reply: StepReply
    position: Position
    tensors: Packed


class Stepper:
    """Counts a gradient once however often its call is repeated, and only at the right weights."""

    def __init__(
        self,
        link: Link,
        path: str,
        layout: Layout,
        sender: Sender,
        position: Position,
        holding: Holding,
    ) -> None:
        self._link = link
        self._path = path
        self._layout = layout
        self._sender = sender
        self.standing = Standing(position, None, holding)
        self._busy = False

    def advance(
        self,
        gradient: Gathered,
        options: str,
        extras: Mapping[str, Array],
        receiver: Receiver,
        reports: bool = True,
    ) -> Operation[StepReply]:
        """Send a gradient exactly once, and give what comes back to `receiver`.

        Without `reports`, the caller has more to do before its own call returns. Until it stands
        at `reported()`, the same gradient is taken for a repeat.
        """
        if self._busy:
            raise Conflict(_BUSY)
        pieces = gradient.pieces
        copies = map(np.ndarray.copy, pieces)  # Lazy: only a call that fails pays for them.
        try:
            self._busy = True
            now, after = self.standing, None
            if now.unanswered or now.unreported or now.holding is not SURE:
                after = yield from self._catch_up(gradient, receiver)
            if after is None:
                position, last, holding, _, _ = self.standing
                step = self._sender.prepare(position, gradient, options, extras)
                self.standing = Standing(position, last, holding, step)
                after = self._take((yield from self._send(step, receiver)), receiver, gradient)
            position, reply, holding, _, _ = after
            assert reply is not None
            if reply.replaced and isinstance(receiver, Handout):
                receiver.error = ParamsReplaced.of(receiver.tree, reply)
            # No call follows this one, up to the caller.
            self.standing = Standing(position, reply, holding, None, None if reports else gradient)
            return reply
        except BaseException:
            # The caller may reuse the gradient's memory. No call comes before the copy.
            if self.standing.unanswered or self.standing.unreported:
                pieces[:] = copies
            raise
        finally:
            self._busy = False

    def settle(self, target: InPlace) -> Operation[StepReply | None]:
        """Finish the unanswered step, if there is one and the service takes it."""
        self._require_idle()
        result = None
        if step := self.standing.unanswered:
            result = yield from self._resend(step, target, self.standing.holding.doubts(target))
            if result:
                self._take(result, target, step.gradient)
        return None if result is None else result.reply

    def reported(self) -> Standing:
        """Where the caller stands once it knows of the latest result."""
        position, last, holding, unanswered, _ = self.standing
        return Standing(position, last, holding, unanswered)

    def look(self, receiver: Receiver, view: str | None) -> Operation[None]:
        """Give `receiver` the service's parameters, or a view of them, and stay in place."""
        position, tensors = yield from self._fetch(view)
        now = self.standing
        if view is not None:
            now = now._replace(holding=now.holding.with_view(tensors.values))
        elif now.unanswered:
            now.unanswered.needs_params |= not self._busy
        elif now.holding.is_new:
            holding = given([tensors.values])._replace(is_new=True)
            now = now._replace(position=position, holding=holding)
        if isinstance(receiver, InPlace):
            self._change(receiver.writes(tensors, True), now)
        else:
            receiver.writes(tensors, True)
            self.standing = now

    def load(self, receiver: Receiver, *, is_updated: bool, settles: bool) -> Operation[None]:
        """Give `receiver` the service's parameters, and go on from them.

        `is_updated` says that its arrays are those that steps change. With `settles`, an unanswered
        step is finished first, so that it cannot land after the download.
        """
        self._require_idle()
        result, step = None, self.standing.unanswered
        if settles and step:
            with suppress(Conflict):  # Loading is the cure for that.
                result = yield from self._resend(step, receiver, as_params=True)
        if result:
            reply, position, tensors = result
        else:
            position, tensors = yield from self._fetch(None)
            reply = StepReply.unused(position.step, _ABANDONED)
        last = reply if step else self.standing.last
        holding = SURE if is_updated else given([tensors.values])
        unreported = step.gradient if step else self.standing.unreported
        self._change(
            receiver.writes(tensors, True), Standing(position, last, holding, None, unreported)
        )
        self.standing = Standing(position, last, holding)

    def move(self, position: Position, holding: Holding = SURE) -> None:
        """Go on from another place, and forget any interrupted step."""
        self.standing = Standing(position, self.standing.last, holding)

    def doubt(self) -> None:
        """Have the next `update` compare its arrays with the service's."""
        self._require_idle()
        self.standing = self.standing._replace(holding=UNSURE)

    def _require_idle(self) -> None:
        if self._busy:
            raise Conflict(_BUSY)

    def _catch_up(self, gradient: Gathered, receiver: Receiver) -> Operation[Standing | None]:
        """Put the caller right before a new step. Gives a standing if that ends the call."""
        now = self.standing
        if now.unreported and gradient.same_as(now.unreported):
            assert now.last is not None
            if isinstance(receiver, Handout):  # The parameters already have the deltas.
                receiver.give_zeros()
                return now._replace(last=now.last._replace(replaced=False))
            return now
        is_doubted = isinstance(receiver, InPlace) and now.holding.doubts(receiver)
        if (earlier := now.unanswered) or is_doubted:
            gradient.detach()  # It may be a view of the parameters.
        if earlier and (result := (yield from self._resend(earlier, receiver, is_doubted))):
            if gradient.same_as(earlier.gradient):
                return self._take(result, receiver, gradient)
            if isinstance(receiver, Handout):
                # Two steps' deltas, summed, would round otherwise than if added in turn.
                reply = result.reply._replace(applied=False, reason=_DISPLACED)
                return self._take(result._replace(reply=reply), receiver, gradient)
            if is_doubted or _has_moved_on(earlier, result.reply):
                return self._decline(gradient, receiver, result.position, result.tensors)
            self._take(result, receiver, earlier.gradient)
        elif isinstance(receiver, InPlace):
            after, writes = Standing(now.position, now.last, SURE), iter(())
            if is_doubted:
                position, tensors = yield from self._fetch(None)
                if not receiver.equals(tensors.values):
                    return self._decline(gradient, receiver, position, tensors)
                after = after._replace(position=position)
                writes = iter(receiver.writes(tensors, True))  # Zeros may differ in their sign.
            self._change(writes, after)
        return None

    def _decline(
        self, gradient: Gathered, receiver: Receiver, position: Position, params: Packed
    ) -> Standing:
        reply = StepReply.unused(position.step, _ELSEWHERE)
        return self._take(_Result(reply, position, params), receiver, gradient)

    def _take(self, result: _Result, receiver: Receiver, gradient: Gathered) -> Standing:
        """Give `receiver` a result. New arrays count as taken only once the call returns them."""
        reply, position, tensors = result
        writes = receiver.writes(tensors, reply.replaced)
        if isinstance(receiver, Handout):
            return Standing(position, reply, SURE if self.standing.holding.is_sure else UNSURE)
        self._change(writes, after := Standing(position, reply, SURE, None, gradient))
        return after

    def _change(self, writes: Iterable[Any], after: Standing) -> None:
        """Change the caller's arrays and its standing together, in one call into C."""
        deque(chain(writes, map(setattr, (self,), ("standing",), (after,))), 0)

    def _resend(self, step: Step, receiver: Receiver, as_params: bool) -> Operation[_Result | None]:
        """An unanswered step's result, or None if the service finds fault with that gradient."""
        step.needs_params |= as_params
        try:
            return (yield from self._send(step, receiver))
        except Refused as error:
            if error.status in (413, 422) and not self.standing.unanswered:
                return None
            raise

    def _send(self, step: Step, receiver: Receiver) -> Operation[_Result]:
        try:
            answer, tensors = yield from self._link.resend(
                partial(self._sender.send, step, receiver)
            )
        except Refused as error:
            if _did_nothing(step, error):
                self.standing = self.standing._replace(unanswered=None)
            raise
        fields = media.from_headers(answer.headers)
        reply = StepReply.of(fields)
        position = self._sender.position_after(step, reply, fields["stamp"], self.standing.last)
        if not step.needs_params:
            return _Result(reply, position, tensors)
        latest, tensors = yield from self._fetch(None)
        reply = reply._replace(step=latest.step, replaced=True)
        return _Result(reply, position.moved_to(latest.step, latest.stamp), tensors)

    def _fetch(self, view: str | None) -> Operation[tuple[Position, Packed]]:
        path = f"{self._path}/params" + ("" if view is None else f"?view={escape(view)}")
        accept = media.RAW if self._sender.ordered else media.SAFETENSORS
        reply = yield from self._link.fetch(Request("GET", path, {"Accept": accept}))
        tensors, fields = read_tensors(self._layout, reply), media.from_headers(reply.headers)
        return self.standing.position.moved_to(fields["step"], fields["stamp"]), tensors


def _has_moved_on(step: Step, reply: StepReply) -> bool:
    """Whether more than this step's own update lies between its position and the reply's."""
    is_own = reply.applied and not reply.restarted and reply.step <= step.position.step + 1
    return reply.replaced and not is_own


def _did_nothing(step: Step, error: Refused) -> bool:
    """A refusal by a proxy, or of the token, says nothing of what earlier attempts did."""
    return step.attempts <= 1 or not ("from_proxy" in error.facts or error.status in (401, 403))
