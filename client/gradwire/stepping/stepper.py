"""Keeps the caller's parameters equal to the session's, through any failure or interruption.

Python handles Ctrl-C only as a function starts, after a call, and at the end of a loop's body. So
Ctrl-C cannot interrupt code that makes no call, or whose work is one call into C. Comments mark the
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
from gradwire.protocol.errors import Conflict, Refused, TooLarge
from gradwire.protocol.layout import Array, Layout, Packed
from gradwire.stepping.bodies import read_tensors
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.held_params import TRUSTED, UNCHECKED, HeldParams, handed_over
from gradwire.stepping.options import escape
from gradwire.stepping.receivers import InPlace, NewArrays, Receiver
from gradwire.stepping.replies import ParamsReplaced, SendReply, StepReply
from gradwire.stepping.saved_error import Feedback
from gradwire.stepping.sender import Position, PreparedStep, Sender
from gradwire.stepping.slices import Slices
from gradwire.transport.effects import Operation
from gradwire.transport.link import Link
from gradwire.transport.messages import Reply, Request

_MANY_TRIES = 50
_BUSY = (
    "This session is in the middle of another step. Wait for it, "
    "or give each thread or task a session of its own."
)
_ABANDONED = "The parameters were loaded during this step, which counted once or not at all."
_DISPLACED = "An interrupted step was finished in this one's place; these are its deltas."
_WRONG_PARAMS = (
    "This gradient was computed at other parameters than the session's, which have now replaced "
    "them. Compute the next one there."
)


class CallerStatus(NamedTuple):
    """What the client knows about its caller.

    It is immutable, and is replaced atomically with any change to the caller's arrays.
    """

    position: Position
    last: StepReply | None
    held: HeldParams
    unanswered: PreparedStep | None = None
    """A step that the service may have applied, and whose result the caller does not have."""
    unreported: Gathered | None = None
    """A gradient whose result is in the caller's arrays, though its call has not returned."""


class _Result(NamedTuple):
    reply: StepReply
    position: Position
    tensors: Packed


class Stepper:
    """Applies each gradient exactly once, and only at the weights that it was computed for.

    A step that is interrupted stays in `status`, and the next call finishes it. If that call has
    the same gradient, it is taken for a retry, not for a new step.
    """

    def __init__(
        self,
        link: Link,
        path: str,
        layout: Layout,
        sender: Sender,
        position: Position,
        held: HeldParams,
    ) -> None:
        self._link = link
        self._path = path
        self._layout = layout
        self._sender = sender
        self.status = CallerStatus(position, None, held)
        self._busy = False
        self._resumed_norm: tuple[StepReply | None, float | None] = None, None
        """A saved gradient norm, which stands in for that of the given reply until the next."""

    @property
    def feedback(self) -> Feedback | None:
        """What the next new step takes from the earlier ones, if they left a rounding error."""
        position, last, _, _, _ = self.status
        if position.carry is None:
            return None
        stands_in_for, norm = self._resumed_norm
        return Feedback(position.carry, norm if stands_in_for is last else last and last.grad_norm)

    @feedback.setter
    def feedback(self, feedback: Feedback | None) -> None:
        self._require_idle()
        carry, norm = feedback or (None, None)
        after = self.status._replace(position=self.status.position._replace(carry=carry))
        self.status, self._resumed_norm = after, (after.last, norm)

    def advance(
        self,
        gradient: Gathered,
        options: str,
        extras: Mapping[str, Array],
        receiver: Receiver,
        reports: bool = True,
    ) -> Operation[StepReply]:
        """Send a gradient exactly once, and give the result to `receiver`.

        Pass `reports=False` if the caller can still be interrupted before it returns to the user.
        The same gradient then counts as a retry until the caller sets `status` to `reported()`.
        """
        if self._busy:
            raise Conflict(_BUSY)
        pieces = gradient.pieces
        copies = map(np.ndarray.copy, pieces)  # Lazy: only a call that fails pays for them.
        try:
            self._busy = True
            now, after = self.status, None
            if now.unanswered or now.unreported or now.held is not TRUSTED:
                after = yield from self._catch_up(gradient, receiver)
            if after is None:
                position, last, held, _, _ = self.status
                step = self._sender.prepare(position, gradient, options, extras)
                self.status = CallerStatus(position, last, held, step)
                after = self._deliver((yield from self._send(step, receiver)), receiver, gradient)
            position, reply, held, _, _ = after
            assert reply is not None
            if reply.replaced and isinstance(receiver, NewArrays):
                receiver.error = ParamsReplaced.of(receiver.tree, reply)
            # Make no call between this line and the return, or Ctrl-C could land there.
            self.status = CallerStatus(position, reply, held, None, None if reports else gradient)
            return reply
        except BaseException:
            # Copy the gradient, since the caller may reuse its memory. No call may come before
            # this, or a second Ctrl-C could skip it.
            if self.status.unanswered or self.status.unreported:
                pieces[:] = copies
            raise
        finally:
            self._busy = False

    def send(
        self, gradient: Gathered, options: str, extras: Mapping[str, Array]
    ) -> Operation[SendReply]:
        """Send a gradient without waiting for its result. The caller stays at its position.

        An interruption needs no record here, since a worker's gradients count once at each step.
        """
        self._require_idle()
        position, nowhere = self.status.position, NewArrays(self._layout, lambda *_: None)
        step = self._sender.prepare(position, gradient, f"{options}&wait=false", extras)
        step.waits = False
        answer, _ = yield from self._link.resend(partial(self._sender.send, step, nowhere))
        fields = media.from_headers(answer.headers)
        if fields["pending"] or fields["applied"]:  # It has delivered the old rounding error.
            taken = StepReply.of(fields)._replace(step=position.step, applied=True)
            position = self._sender.position_after(step, taken, position.stamp, None)
            self.status = self.status._replace(position=position)
        return SendReply(fields["step"], fields["pending"], fields["applied"], fields.get("reason"))

    def settle(self, target: InPlace) -> Operation[StepReply | None]:
        """Finish the interrupted step. Returns None if there is none, or if it is refused."""
        self._require_idle()
        result = None
        if step := self.status.unanswered:
            result = yield from self._resend(step, target, self.status.held.needs_check(target))
            if result:
                self._deliver(result, target, step.gradient)
        return None if result is None else result.reply

    def reported(self) -> CallerStatus:
        """The status for when the user has received the latest result."""
        position, last, held, unanswered, _ = self.status
        return CallerStatus(position, last, held, unanswered)

    def peek(self, receiver: Receiver, view: str | None) -> Operation[None]:
        """Give `receiver` the service's parameters, or a view of them, without going on from them.

        The exception is a caller that has only just attached: it goes on from what it reads.
        """
        position, tensors = yield from self._fetch(view)
        now = self.status
        if view is not None:
            now = now._replace(held=now.held.with_view(tensors.values))
        elif now.unanswered:
            now.unanswered.needs_params |= not self._busy
        elif now.held.is_new:
            held = handed_over([tensors.values])._replace(is_new=True)
            now = now._replace(position=position, held=held)
        if isinstance(receiver, InPlace):
            self._commit(receiver.writes(tensors, True), now)
        else:
            receiver.writes(tensors, True)
            self.status = now

    def load(self, receiver: Receiver, *, is_updated: bool, settles: bool) -> Operation[None]:
        """Give `receiver` the service's parameters, and go on from them.

        `is_updated` says that the receiver's arrays are the ones that steps will change. With
        `settles`, an interrupted step is finished first, so that it cannot be applied after the
        download.
        """
        self._require_idle()
        result, step = None, self.status.unanswered
        if settles and step:
            with suppress(Conflict):  # Loading the parameters resolves the conflict.
                result = yield from self._resend(step, receiver, as_params=True)
        if result:
            reply, position, tensors = result
        else:
            position, tensors = yield from self._fetch(None)
            reply = StepReply.unused(position.step, _ABANDONED)
            if step and position.step > step.position.step:  # It may have delivered the error.
                position = position._replace(carry=None)
        last = reply if step else self.status.last
        held = TRUSTED if is_updated else handed_over([tensors.values])
        unreported = step.gradient if step else self.status.unreported
        self._commit(
            receiver.writes(tensors, True), CallerStatus(position, last, held, None, unreported)
        )
        self.status = CallerStatus(position, last, held)

    def move(self, position: Position, held: HeldParams = TRUSTED) -> None:
        """Go on from another position, and forget any interrupted step."""
        self.status = CallerStatus(position, self.status.last, held)

    def require_check(self) -> None:
        """Have the next `update` compare its arrays with the service's."""
        self._require_idle()
        self.status = self.status._replace(held=UNCHECKED)

    def _require_idle(self) -> None:
        if self._busy:
            raise Conflict(_BUSY)

    def _catch_up(self, gradient: Gathered, receiver: Receiver) -> Operation[CallerStatus | None]:
        """Finish any interrupted step, and check the caller's arrays, before a new step.

        Returns the final status if that completes the call, or None if `gradient` must still be
        sent.
        """
        now = self.status
        if now.unreported and gradient.same_as(now.unreported):
            assert now.last is not None
            if isinstance(receiver, NewArrays):  # The parameters already have the deltas.
                receiver.give_zeros()
                return now._replace(last=now.last._replace(replaced=False))
            return now
        must_check = isinstance(receiver, InPlace) and now.held.needs_check(receiver)
        if (earlier := now.unanswered) or must_check:
            gradient.detach()  # It may be a view of the parameters.
        if earlier and (result := (yield from self._resend(earlier, receiver, must_check))):
            if gradient.same_as(earlier.gradient):
                return self._deliver(result, receiver, gradient)
            if isinstance(receiver, NewArrays):
                # Return the earlier step's deltas alone. The sum of two steps' deltas would round
                # differently from adding them in turn.
                reply = result.reply._replace(applied=False, reason=_DISPLACED)
                return self._deliver(result._replace(reply=reply), receiver, gradient)
            if must_check or _has_moved_on(earlier, result.reply):
                return self._replace_params(gradient, receiver, result.position, result.tensors)
            self._deliver(result, receiver, earlier.gradient)
        elif isinstance(receiver, InPlace):
            after, writes = CallerStatus(now.position, now.last, TRUSTED), iter(())
            if must_check:
                position, tensors = yield from self._fetch(None)
                if not receiver.equals(tensors.values):
                    return self._replace_params(gradient, receiver, position, tensors)
                after = after._replace(position=position)
                writes = iter(receiver.writes(tensors, True))  # Equal zeros may differ in sign.
            self._commit(writes, after)
        return None

    def _replace_params(
        self, gradient: Gathered, receiver: Receiver, position: Position, params: Packed
    ) -> CallerStatus:
        """Drop a gradient of the wrong parameters, and give `receiver` the right ones."""
        reply = StepReply.unused(position.step, _WRONG_PARAMS)
        return self._deliver(_Result(reply, position, params), receiver, gradient)

    def _deliver(self, result: _Result, receiver: Receiver, gradient: Gathered) -> CallerStatus:
        """Give `receiver` a result, and return the status that follows.

        For new arrays, the status is not stored yet, since the user has them only once the call
        returns.
        """
        reply, position, tensors = result
        writes = receiver.writes(tensors, reply.replaced)
        if isinstance(receiver, NewArrays):
            return CallerStatus(
                position, reply, TRUSTED if self.status.held.is_trusted else UNCHECKED
            )
        self._commit(writes, after := CallerStatus(position, reply, TRUSTED, None, gradient))
        return after

    def _commit(self, writes: Iterable[Any], after: CallerStatus) -> None:
        """Change the caller's arrays and `status` in one call into C, which Ctrl-C cannot split."""
        deque(chain(writes, map(setattr, (self,), ("status",), (after,))), 0)

    def _resend(
        self, step: PreparedStep, receiver: Receiver, as_params: bool
    ) -> Operation[_Result | None]:
        """Send an interrupted step again. Returns None if its gradient is refused as unusable."""
        step.needs_params |= as_params
        try:
            return (yield from self._send(step, receiver))
        except Refused as error:
            if error.status in (413, 422) and not self.status.unanswered:
                return None
            raise

    def _send(self, step: PreparedStep, receiver: Receiver) -> Operation[_Result]:
        try:
            answer, tensors = yield from self._link.resend(
                partial(self._sender.send, step, receiver)
            )
        except Refused as error:
            if _was_never_applied(step, error):
                self.status = self.status._replace(unanswered=None)
            raise
        fields = media.from_headers(answer.headers)
        reply = StepReply.of(fields)
        earlier = None
        if step.position.carry is not None and (feedback := self.feedback):
            earlier = reply._replace(grad_norm=feedback.grad_norm)
        position = self._sender.position_after(step, reply, fields["stamp"], earlier)
        if reply.replaced and were_replaced(step.position, fields):
            position = Position(position.step, position.stamp)
        if not step.needs_params:
            result = _Result(reply, position, tensors)
            if reply.done and reply.applied and reply.replaced and isinstance(receiver, NewArrays):
                return (yield from self._as_deltas(step, result))
            return result
        latest, tensors = yield from self._fetch(None, position)
        return _Result(reply._replace(step=latest.step, replaced=True), latest, tensors)

    def _as_deltas(self, step: PreparedStep, result: _Result) -> Operation[_Result]:
        """A loop that only adds should end within a rounding of the best point, not in an error."""
        with suppress(Refused):  # The model may be too large for JSON.
            if deltas := (yield from self._link.resend(partial(self._sender.nearest_deltas, step))):
                return _Result(result.reply._replace(replaced=False), result.position, deltas)
        return result

    def _fetch(
        self, view: str | None, before: Position | None = None
    ) -> Operation[tuple[Position, Packed]]:
        """The parameters, and the position of a caller that goes on from them."""
        slices = None if view else self._sender.slices
        reply, tensors = (
            yield from self._fetch_slices(slices) if slices else self._fetch_whole(view)
        )
        fields = media.from_headers(reply.headers)
        before = before or self.status.position
        carry = None if were_replaced(before, fields) else before.carry
        return Position(fields["step"], fields["stamp"], carry), tensors

    def _fetch_slices(self, slices: Slices) -> Operation[tuple[Reply, Packed]]:
        """If the slices keep moving, ask one replica for them all, which has the others wait."""
        if found := (yield from self._link.resend(slices.params)):
            return found
        if not slices.are_those_of(info := (yield from self._link.call("GET", self._path))):
            self._sender.configure(info)
        try:
            return (yield from self._fetch_whole(None))
        except TooLarge:
            if found := (yield from self._link.resend(partial(slices.params, tries=_MANY_TRIES))):
                return found
            raise

    def _fetch_whole(self, view: str | None) -> Operation[tuple[Reply, Packed]]:
        path = f"{self._path}/params" + ("" if view is None else f"?view={escape(view)}")
        accept = media.RAW if self._sender.ordered else media.SAFETENSORS
        reply = yield from self._link.fetch(Request("GET", path, {"Accept": accept}))
        return reply, read_tensors(self._layout, reply)


def were_replaced(since: Position, now: Mapping[str, Any]) -> bool:
    """Whether the session's parameters were replaced after a caller was at this position.

    `now` has the session's `step`, `stamp` and `replaced_at`, which a 0.1.0 service leaves out.
    """
    # New parameters at step 0 change the stamp, and leave the step at 0.
    is_new_start = since.step == now["step"] == 0 and since.stamp != now["stamp"]
    return is_new_start or since.step < int(now.get("replaced_at", 0))


def _has_moved_on(step: PreparedStep, reply: StepReply) -> bool:
    """Whether the reply's parameters include other changes than this step's own update."""
    is_own = reply.applied and not reply.restarted and reply.step <= step.position.step + 1
    return reply.replaced and not is_own


def _was_never_applied(step: PreparedStep, error: Refused) -> bool:
    """Whether this refusal proves that no attempt at the step was applied.

    A refusal by a proxy, or of the token, says nothing about earlier attempts.
    """
    return step.attempts <= 1 or not ("from_proxy" in error.facts or error.status in (401, 403))
