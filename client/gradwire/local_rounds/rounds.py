"""`LocalRounds`: the calls that a training loop makes."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, SupportsFloat

import numpy as np

from gradwire.adapter import Adapter, Checkpoint, Gathered, Phase
from gradwire.client import Client
from gradwire.local_rounds.methods import Choice
from gradwire.local_rounds.opening import open_model, open_session
from gradwire.local_rounds.saved import SavedRound
from gradwire.local_rounds.session import RoundsSession
from gradwire.local_rounds.start import RoundStart
from gradwire.protocol.errors import Invalid
from gradwire.stepping.replies import StepReply
from gradwire.trees import session_dtype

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
_log = logging.getLogger("gradwire")


class LocalRounds:
    """Trains a model locally, and merges it with the other workers' copies after each round.

    The gradient that the service's optimizer gets is the round's starting weights minus the trained
    ones. A round counts once however often `sync` is interrupted, and not at all if the session's
    weights were replaced since it began. Use it from one thread at a time.
    """

    def __init__(
        self,
        client: Client,
        params: Any,
        method: str = "fedavg",
        *,
        optimizer: Choice = None,
        buffers: Iterable[str] = (),
        groups: Sequence[Mapping[str, Any]] = (),
        resume: bool | None = None,
        **settings: Any,
    ) -> None:
        """Create or join the session, and start a round. A worker that joins gets its weights.

        Args:
            params: A torch module, or NumPy arrays in any lists and dicts.
            method: `fedavg`, `fedadam`, `fedyogi`, `fedadagrad` or `diloco`.
            optimizer: Options to change in the method's outer optimizer or, with a `name`, another.
            buffers: Names or patterns of tensors to average and never optimize. A module's buffers
                are known, and so are BatchNorm's statistics by their usual names.
            resume: If `id` has had rounds and no state is loaded: True to go on from its weights,
                or False to start over from these.
            settings: As for `Client.create`: `id`, `worker`, `workers` and so on.
        """
        model = open_model(params, buffers)
        if not model.names:
            raise Invalid("The model has no tensor of floats to share.")
        start = RoundStart(model, settings.get("dtype") or session_dtype(model.arrays))
        if model.averaged:
            groups = [{"match": model.averaged, "average": True}, *groups]
        create = partial(Adapter, client, start, resume=resume, groups=list(groups), **settings)
        adapter = open_session(create, method, optimizer)
        adapter.take_early()  # Training comes next, and would be wasted at other weights.
        # The session has had no round, but may have been given starting weights.
        if resume and adapter.phase is Phase.UNDECIDED:
            adapter.take()
        if adapter.phase is Phase.UNDECIDED:
            start.copy_from_model()
        else:
            start.copy_into_model()
        self._adapter, self._start = adapter, start
        self._difference: Gathered
        """What the latest `sync` sent, kept for a retry."""
        self._has_warned = False
        self.session = RoundsSession(adapter, start)

    def sync(
        self, *, weight: SupportsFloat | None = None, loss: SupportsFloat | None = None
    ) -> StepReply:
        """End a round, and put the next one's starting point in the model.

        `weight` is this worker's share, such as its number of examples. After an interruption,
        the next call ends the same round with the same difference.
        """
        start = self._start
        start.model.refresh()
        if reply := start.unreported:
            start.copy_into_model()
        else:
            reply = self._send(weight, loss)
        # As in `counts_once`, no call may follow this line, or Ctrl-C could land after it.
        stepper = self._adapter.session.stepper
        stepper.status, start.unreported = stepper.reported(), None
        return reply

    def pull(self) -> None:
        """Put the session's latest weights in the model, and start a round from them."""
        self.session.load(self._start.model.source)

    def catch_up(self) -> int:
        """Apply the rule for resuming now, and return the number of rounds that the run has had.

        A round whose `sync` was interrupted is not counted, since the next `sync` ends it.
        """
        self._start.model.refresh()
        self._adapter.decide()
        count = self._adapter.count()
        reply = self._unreported()
        return max(count - 1, 0) if reply and reply.applied else count

    def state_dict(self) -> dict[str, Any]:
        """The outer optimizer's state and this round's. Save it with the inner optimizer's."""
        start = self._start
        start.model.refresh()
        checkpoint = self._adapter.checkpoint()
        if not checkpoint.params:  # The run is about to start over.
            checkpoint = replace(checkpoint, params=start.named)
        is_current = start.match(checkpoint.params)
        saved = SavedRound(
            checkpoint,
            dict(zip(start.layout.names, start.types, strict=True)),
            start.trained() if is_current else {},
            is_void=start.is_void or not is_current,
            unreported=self._unreported(),
        )
        return saved.to_dict(start.layout, start.model)

    def load_state_dict(self, state: Mapping[str, Any], *, rewind: bool = False) -> None:
        """Put the session, and the tensors that the model shares, back to a saved state.

        A worker whose team is still training joins it instead, unless told to `rewind` it.
        """
        adapter, start = self._adapter, self._start
        saved = SavedRound.from_dict(state, start.layout)
        checkpoint = saved.checkpoint
        # Keep the current values of these settings: they describe the deployment, not the run.
        checkpoint.settings |= {key: adapter.settings.get(key) for key in ("workers", "wire")}
        start.model.refresh()
        start.unreported, start.is_void = None, True
        adapter.load(checkpoint, rewind=rewind)
        if adapter.phase is Phase.JOINED and not self._is_team_at(checkpoint):
            # Void the round, since the model's own checkpoint may yet be loaded over the team's
            # weights.
            start.resume(start.named, start.model.types, {}, is_void=True)
            return
        types = [saved.types[name] for name in start.layout.names]
        start.resume(checkpoint.params, types, saved.trained, saved.is_void)
        start.unreported = saved.unreported
        if rewind or not adapter.is_shared:  # A worker waits: its team may be restarting.
            adapter.prepare()

    def _send(self, weight: SupportsFloat | None, loss: SupportsFloat | None) -> StepReply:
        adapter, start = self._adapter, self._start
        if not adapter.prepare():
            start.is_void = True
        if is_void := start.is_void:  # Still send it, since a team may be waiting.
            weight, loss = 0, None
        is_repeat = not adapter.session.is_settled
        if not is_repeat:
            self._difference = start.difference()
            if not self._has_warned and weight != 0 and _is_zero(self._difference):
                self._has_warned = True
                _log.warning(_UNTRAINED, adapter.session.id)
        reply = adapter.step(self._difference, weight=weight, loss=loss)
        if self._can_send_again(reply) and not adapter.is_shared:  # For workers, `step` does this.
            adapter.session.report()
            reply = adapter.step(self._difference, weight=weight, loss=loss)
        if reply.replaced and not (reply.applied or reply.restarted or adapter.is_shared):
            _log.warning(_REPLACED, adapter.session.id)
        if is_repeat or (reply.replaced and not start.moved):
            start.copy_into_model()
        return reply._replace(applied=False, reason=_VOID) if is_void else reply

    def _can_send_again(self, reply: StepReply) -> bool:
        """Whether the round was declined, as after a restore, although its start is unchanged."""
        return reply.replaced and not (reply.applied or reply.restarted or self._start.moved)

    def _unreported(self) -> StepReply | None:
        """The reply that the next `sync` will return, without ending another round."""
        session = self._adapter.session
        if self._adapter.phase is not Phase.FOLLOWING or session.is_settled or not session.last:
            return self._start.unreported
        return None if self._can_send_again(session.last) else session.last

    def _is_team_at(self, checkpoint: Checkpoint) -> bool:
        """Whether the team is still in the saved round, as when it waits for this worker."""
        starts = self._start.named.items()
        is_same = all(np.array_equal(start, checkpoint.params[name]) for name, start in starts)
        return is_same and self._adapter.count() == checkpoint.count


def _is_zero(difference: Gathered) -> bool:
    """Whether all values are zero. Checking the last one first nearly always saves a full pass."""
    return not any(len(piece) and (piece[-1] or piece.any()) for piece in difference.pieces)
