"""`LocalRounds`: the calls that a training loop makes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self, SupportsFloat

import numpy as np

from gradwire.adapter import Adapter, Checkpoint, Gathered, Phase
from gradwire.client import Client
from gradwire.local_rounds.methods import Choice, follows_team
from gradwire.local_rounds.opening import open_model, open_session
from gradwire.local_rounds.outer_step import OuterStep
from gradwire.local_rounds.saved import SavedRound
from gradwire.local_rounds.session import RoundsSession
from gradwire.local_rounds.start import RoundStart
from gradwire.local_rounds.streaming.merging import StreamStart
from gradwire.local_rounds.streaming.plan import plan_of
from gradwire.local_rounds.streaming.saved import SavedStream
from gradwire.local_rounds.streaming.settings import in_updates
from gradwire.local_rounds.streaming.stream import Stream
from gradwire.protocol.errors import GradwireError, Invalid
from gradwire.stepping.replies import SendReply, StepReply
from gradwire.trees import session_dtype

_NO_LOCAL_STEPS = (
    "This LocalRounds counts no steps. Give it local_steps, or end rounds with sync()."
)


class LocalRounds:
    """Trains a model locally, and merges it with the other workers' copies after each round.

    The gradient that the service's optimizer gets is the round's starting weights minus the trained
    ones. A round counts once however often `sync` is interrupted, and not at all if the session's
    weights were replaced since it began. Use it from one thread at a time.

    With `local_steps`, call `step` after each local step instead. The model can then be synced in
    `fragments`, and in the background.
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
        local_steps: int | None = None,
        fragments: int = 1,
        delay: int = 0,
        mix: float | None = None,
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
            local_steps: How many calls of `step` make a round.
            fragments: How many parts the model is synced in, each at its own point in the round.
            delay: How many local steps go on between sending a fragment and merging the result.
            mix: The share of its own weights that a worker keeps in a merge. By default it takes
                the session's, and adds what it has trained since it sent the fragment.
            settings: As for `Client.create`: `id`, `worker`, `workers` and so on.
        """
        plan = plan_of(local_steps, fragments, delay, mix)
        model = open_model(params, buffers)
        if not model.names:
            raise Invalid("The model has no tensor of floats to share.")
        dtype = settings.get("dtype") or session_dtype(model.arrays)
        start = StreamStart(model, dtype) if plan else RoundStart(model, dtype)
        if plan:
            plan.check_fits(len(model.names))
            settings = in_updates(settings, plan, {})
        if model.averaged:
            groups = [{"match": model.averaged, "average": True}, *groups]
        create = partial(Adapter, client, start, resume=resume, groups=list(groups), **settings)
        adapter = open_session(create, method, optimizer, settings)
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
        self._outer_step = OuterStep(adapter, start, follows_team(method, optimizer, settings))
        self._stream = None
        if plan and isinstance(start, StreamStart):
            self._stream = Stream(plan, adapter, start, self._outer_step)
        self.session = RoundsSession(adapter, start, self._stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:  # Wait for nobody, and do not hide the error behind another.
            self._leave_quietly()

    @property
    def local_step(self) -> int:
        """How many local steps the run has had. A worker that was late skips to its team's."""
        if not self._stream:
            raise Invalid(_NO_LOCAL_STEPS)
        return self._stream.local_step

    def step(
        self, *, weight: SupportsFloat | None = None, loss: SupportsFloat | None = None
    ) -> StepReply | None:
        """Count a local step, send the fragment that is due, and merge the one that is.

        Returns the reply that it merged, if any. `weight` and `loss` are used only if it sends.
        After an error or an interruption, the next call finishes this one, and counts no new step.
        """
        if not (stream := self._stream):
            raise Invalid(_NO_LOCAL_STEPS)
        reply = stream.step(weight, loss)
        stream.progress = stream.reported()  # As in `sync`, no call may follow this line.
        return reply

    def sync(
        self, *, weight: SupportsFloat | None = None, loss: SupportsFloat | None = None
    ) -> StepReply:
        """End a round, and put the next one's starting point in the model.

        `weight` is this worker's share, such as its number of examples. After an interruption,
        the next call ends the same round with the same difference. With `local_steps`, it exchanges
        every fragment now, which counts as a whole round.
        """
        if stream := self._stream:
            last = stream.sync(weight, loss)
            stream.progress = stream.reported()
            return last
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

    def send(
        self,
        *,
        weight: SupportsFloat | None = None,
        loss: SupportsFloat | None = None,
        worker: str | int | None = None,
    ) -> SendReply:
        """End a round without waiting for its result. Call `pull` before training again.

        It needs workers in population or async mode. With `worker`, one model stands for many
        clients: it sends under that name, and goes back to the round's start for the next client.
        """
        if self._stream:
            raise Invalid("With local_steps, each result is merged, so use step() and not send().")
        self._start.model.refresh()
        reply = self._outer_step.send_and_go(worker, weight, loss)
        if worker is not None:
            self._start.copy_into_model()
        return reply

    def close(self) -> None:
        """Merge the fragment that is under way, if any, and leave the team, if this is a worker."""
        try:
            if self._stream:
                self._stream.merge()
        except BaseException:
            self._leave_quietly()
            raise
        self._adapter.close()

    def pull(self) -> None:
        """Put the session's latest weights in the model, and start a round from them."""
        self.session.load(self._start.model.source)

    def catch_up(self) -> int:
        """Apply the rule for resuming now, and return the number of rounds that the run has had.

        A round whose `sync` was interrupted is not counted, since the next `sync` ends it.
        """
        if stream := self._stream:
            stream.settle()
        self._start.model.refresh()
        self._adapter.decide()
        count = self._adapter.count(is_binding=not self._stream)
        if stream:
            stream.align()
            return stream.rounds_in(count)
        reply = self._unreported()
        return max(count - 1, 0) if reply and reply.applied else count

    def state_dict(self) -> dict[str, Any]:
        """The outer optimizer's state and this round's. Save it with the inner optimizer's."""
        start, stream = self._start, self._stream.saved() if self._stream else None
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
            unreported=None if stream else self._unreported(),
            stream=stream,
        )
        return saved.to_dict(start.layout, start.model)

    def load_state_dict(self, state: Mapping[str, Any], *, rewind: bool = False) -> None:
        """Put the session, and the tensors that the model shares, back to a saved state.

        A worker whose team is still training joins it instead, unless told to `rewind` it.
        """
        adapter, start, stream = self._adapter, self._start, self._stream
        saved = SavedRound.from_dict(state, start.layout)
        saved.check_fits(stream.plan if stream else None)
        checkpoint = saved.checkpoint
        # Keep the current values of these settings: they describe the deployment, not the run.
        checkpoint.settings |= {key: adapter.settings.get(key) for key in ("workers", "wire")}
        if stream:
            stream.drop()
        start.model.refresh()
        start.unreported, start.is_void = None, True
        adapter.load(checkpoint, rewind=rewind)
        if adapter.phase is Phase.JOINED and not self._is_team_at(checkpoint):
            # Void the round, since the model's own checkpoint may yet be loaded over the team's
            # weights.
            start.resume(start.named, start.model.types, {}, is_void=True)
            if stream:
                stream.align()
            return
        types = [saved.types[name] for name in start.layout.names]
        start.resume(checkpoint.params, types, saved.trained, saved.is_void)
        if stream:
            stream.resume(saved.stream or SavedStream(1, 0), checkpoint.count)
        else:
            start.unreported = saved.unreported
        if rewind or not adapter.is_shared:  # A worker waits: its team may be restarting.
            adapter.prepare()

    def _send(self, weight: SupportsFloat | None, loss: SupportsFloat | None) -> StepReply:
        start, outer_step = self._start, self._outer_step
        outer_step.prepare(is_new_round=self._adapter.session.is_settled)
        is_repeat = not self._adapter.session.is_settled
        if not is_repeat:
            self._difference = outer_step.difference(weight)
        reply = outer_step.send(self._difference, weight, loss)
        if is_repeat or (reply.replaced and not start.moved):
            start.copy_into_model()
        return reply

    def _leave_quietly(self) -> None:
        def leave() -> None:
            with suppress(GradwireError):
                self._adapter.close()

        if self._stream:  # A difference that is still on its way would join the team again.
            self._stream.after_exchange(leave)
        leave()

    def _unreported(self) -> StepReply | None:
        """The reply that the next `sync` will return, without ending another round."""
        session = self._adapter.session
        if self._adapter.phase is not Phase.FOLLOWING or session.is_settled or not session.last:
            return self._start.unreported
        return None if self._outer_step.can_send_again(session.last) else session.last

    def _is_team_at(self, checkpoint: Checkpoint) -> bool:
        """Whether the team is still in the saved round, as when it waits for this worker."""
        starts = self._start.named.items()
        is_same = all(np.array_equal(start, checkpoint.params[name]) for name, start in starts)
        return is_same and self._adapter.count() == checkpoint.count
