"""One step of the outer optimizer: from the model's difference to the session's reply."""

import logging
from typing import SupportsFloat

from gradwire.adapter import Adapter, Gathered
from gradwire.local_rounds.averaging import buffer_share
from gradwire.local_rounds.period import PeriodFollower
from gradwire.local_rounds.start import RoundStart
from gradwire.protocol.errors import Invalid
from gradwire.stepping.replies import SendReply, StepReply

_VOID = (
    "This round may have begun at other weights than the session's, so it was given no weight. "
    "Call pull() after loading a state that the session has moved on from."
)
_UNTRAINED = (
    "A round of the session %s ended with the model unchanged. If it was trained, then LocalRounds "
    "holds other tensors than the training does: pass it the module, or the dict that is updated."
)
_REPLACED = (
    "The weights of the session %s were replaced during this round, so its training is dropped. "
    "Call pull() after a restore or a set_params, before you train."
)
_ALL_FROZEN = (
    "All tensors of a fragment are frozen, so it was sent as no rows, which was refused: {} "
    "Freeze them before you make LocalRounds, or choose an elementwise outer optimizer."
)
_log = logging.getLogger("gradwire")


class OuterStep:
    """Call `prepare`, `difference` and `send` in turn. Only the first two read the model."""

    def __init__(self, adapter: Adapter, start: RoundStart, follows_team: bool) -> None:
        self._adapter, self._start = adapter, start
        self._follower = PeriodFollower(adapter) if follows_team else None
        self._has_warned = False

    def prepare(self, is_new_round: bool) -> None:
        if not self._adapter.prepare():
            self._start.is_void = True
        if self._follower and is_new_round:
            self._follower.update()

    def difference(self, weight: SupportsFloat | None, places: range | None = None) -> Gathered:
        """The gradient for these tensors, or for all. The next call reuses its memory."""
        start = self._start
        averaged = start.averaged if places is None else start.averaged.intersection(places)
        share = buffer_share(self._adapter) if averaged else 1.0
        difference = start.difference(places, share)
        is_suspect = not (self._has_warned or start.is_void) and weight != 0 and share != 0
        if is_suspect and _is_zero(difference) and not (places and self._is_any_trained()):
            self._has_warned = True
            _log.warning(_UNTRAINED, self._adapter.session.id)
        return difference

    def send(
        self, difference: Gathered, weight: SupportsFloat | None, loss: SupportsFloat | None
    ) -> StepReply:
        """Until the session is told to `report`, the same difference is taken for a retry."""
        adapter = self._adapter
        if is_void := self._start.is_void:  # Still send it, since a team may be waiting.
            weight, loss = 0, None
        try:
            reply = adapter.step(difference, weight=weight, loss=loss)
        except Invalid as error:
            if difference.selection.rows:
                raise Invalid(_ALL_FROZEN.format(error.detail)) from error
            raise
        if self.can_send_again(reply) and not adapter.is_shared:  # For workers, `step` does this.
            adapter.session.report()
            reply = adapter.step(difference, weight=weight, loss=loss)
        if reply.replaced and not (reply.applied or reply.restarted or adapter.is_shared):
            _log.warning(_REPLACED, adapter.session.id)
        return reply._replace(applied=False, reason=_VOID) if is_void else reply

    def send_and_go(
        self, worker: str | int | None, weight: SupportsFloat | None, loss: SupportsFloat | None
    ) -> SendReply:
        """All three calls in one, for a round whose result nobody here waits for."""
        self.prepare(is_new_round=True)
        if self._start.is_void:
            return SendReply(self._adapter.session.next_step, False, False, _VOID)
        return self._adapter.send(self.difference(weight), worker, weight=weight, loss=loss)

    def can_send_again(self, reply: StepReply) -> bool:
        """Whether the round was declined, as after a restore, although its start is unchanged."""
        return reply.replaced and not (reply.applied or reply.restarted or self._start.moved)

    def _is_any_trained(self) -> bool:
        self._start.model.refresh()
        return bool(self._start.trained())


def _is_zero(difference: Gathered) -> bool:
    """Whether all values are zero. Checking the last one first nearly always saves a full pass."""
    return not any(len(piece) and (piece[-1] or piece.any()) for piece in difference.pieces)
