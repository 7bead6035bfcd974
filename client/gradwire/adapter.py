"""What the torch, JAX and local-rounds adapters build on, and what another adapter needs.

An adapter subclasses `Weights` to say where parameters go, and gives `Adapter.step` its gradients.
`Adapter` alone decides whether the model's weights are the session's. In a session with workers,
it asks a `Worker` what the rest of the team allows.
"""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import Any, Concatenate, ParamSpec, TypeVar, Unpack

import numpy as np

from gradwire.checkpoint import Checkpoint, layout_settings
from gradwire.client import Client
from gradwire.narrow_floats import check_narrow_floats
from gradwire.protocol.errors import Conflict, Invalid, LostData, NotFound, StepConflict, quoted
from gradwire.protocol.layout import Array, Layout
from gradwire.session import Document, Report, Session
from gradwire.settings import chosen_name, for_service, with_shards
from gradwire.stepping.early import EarlyStep
from gradwire.stepping.gathering import Gathered, Gatherer
from gradwire.stepping.options import StepOptions
from gradwire.stepping.receivers import InPlace
from gradwire.stepping.replies import SendReply, StepReply
from gradwire.team import Team
from gradwire.weights import Tensors, Weights
from gradwire.worker import Worker, count_in

__all__ = [
    "Adapter",
    "Checkpoint",
    "Gathered",
    "Gatherer",
    "Layout",
    "Phase",
    "Weights",
    "counts_once",
]

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

_RESUME_UNDECIDED = (
    "The session {} has had {} updates, and this model does not hold its weights. Pass resume=True "
    "to go on from the session's weights, or resume=False to start over from this model's. Or load "
    "a checkpoint of the optimizer before the first step."
)
_OR_START_OVER = "Or pass resume=False to start over, or load a checkpoint before the first step."
_TAKEN_LATE = (
    "The model got the weights of the session %s only after its first gradient had been computed, "
    "so that step is skipped. Take the session's weights before the first forward pass."
)
_NOT_SENT = (
    "The weights changed before this worker's first step in the session %s, which others have "
    "updated, so it takes theirs and skips that step. To set them back, load the optimizer's state "
    "with rewind=True."
)
_OVERTAKEN = (
    "Another restarted worker set the session %s back first, so this one goes on from its weights "
    "and skips this step."
)
_KEEPS_SHARDS = (
    "The session %s was imported with shards=%d, which it keeps, though this run asks for %s. "
    "To change that, import its checkpoint again."
)
_LOST = (
    "The session {} is at step {}, and this model at step {}: the store has lost steps, or was "
    "restored from a backup. Load a checkpoint, or start again with resume=True to go on from what "
    "the store has."
)
_REPLACED = (
    "The session %s was restored or given other weights, so the model takes those and this step is "
    "skipped. Your loop and schedulers have not been set back."
)
_STATE_APART = (
    "The session %s was restored or changed by another caller since this model's last step, so "
    "its state may not belong with the model's weights."
)
_log = logging.getLogger("gradwire")


class Phase(Enum):
    """How the model's weights relate to the session's. Every step leads to FOLLOWING."""

    UNDECIDED = auto()
    """The session holds an earlier run, and it is still open whether that or the model goes on."""
    JOINED = auto()
    """The model should hold the session's weights, and any change to it will be discarded."""
    LOADED = auto()
    """A checkpoint awaits upload. That is delayed, since the model may be loaded after it."""
    RESTORED = auto()
    """The checkpoint was uploaded early, and is uploaded again if the model changes first."""
    CHANGING = auto()
    """An upload of outside changes to the model was interrupted, and must be repeated."""
    FOLLOWING = auto()
    """`Weights` has the same bits as the session."""


class Adapter:
    """Keeps one model and one session in the same run. Use it from one thread at a time.

    It is the only owner of `phase`, and it applies the rule for resuming: a checkpoint that is
    loaded before the first step wins, and otherwise `resume` chooses between the session's run and
    the model's. Without workers, the constructor changes no weight. A worker joins its team's run,
    unless the whole team has restarted.
    """

    session: Session
    """The session that steps go through. Each upload of a checkpoint replaces this object."""

    def __init__(
        self,
        client: Client,
        weights: Weights,
        *,
        id: str | None = None,
        worker: str | int | None = None,
        resume: bool | None = None,
        session: Session | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are those of `Client.create`. With `session`, the model takes its weights."""
        if resume not in (None, True, False):
            raise Invalid(f"resume must be True or False, not {quoted(resume)}.")
        if resume and id is None:
            raise Invalid("resume=True goes on from a named session: give its `id`.")
        self.client, self.weights = client, weights
        settings = for_service(settings, weights.layout.shapes_by_name)
        self.settings = {key: value for key, value in settings.items() if key != "dtype"}
        """The settings that create or join the session, without `dtype`, which the layout gives."""
        self.resume = None if resume is None else bool(resume)
        self.is_shared = bool((session.settings if session else settings).get("workers"))
        self.phase = Phase.UNDECIDED
        self.last: StepReply | None = None
        """The latest step's reply. None before the first, and after one that was skipped."""
        self.has_stepped = False
        self.uploaded_as: Document = {}
        """The session's description just after the latest upload."""
        self.mismatch: Conflict | None = None
        """The error that joining gave, if the session has other settings. An upload clears it."""
        self._worker_name = worker
        self._early: EarlyStep | None = None
        self._early_steps_before_upload = 0
        self._loaded: Checkpoint | None = None
        self._patched: Document = {}
        """The settings that this caller has patched, which a pending upload must not undo."""
        self._baselines: list[Report] = []
        """Metrics reported before the first step of a run that will start its session over."""
        self._set_aside: tuple[Array, int] | None = None
        """The model's own weights, if the session's replaced them early, and the session's updates.

        A later `load` may have to put them back.
        """
        self._in_flight: tuple[list[Array], Iterable[Array]] = [], ()
        """The current gradient's pieces, and lazy copies of them for `counts_once`."""
        self._worker: Worker | None = None
        if session:
            self.session = session
            session.bind()
            self.take()
        else:
            self._open(id)
        if self.is_shared:
            self._worker = Worker(client, self.session, self.resume)
            if self.phase is Phase.UNDECIDED:
                self._join(self._worker)

    @property
    def team(self) -> Team | None:
        """This worker's part in the roll call, or None if it is not a worker."""
        return self._worker.team if self._worker else None

    @property
    def early_steps(self) -> int:
        """How many steps have taken over a transfer that `start_early` began."""
        return self._early_steps_before_upload + self.session.early_steps

    @property
    def will_take(self) -> bool:
        """Whether `resume=True` has yet to replace the model's weights with the session's."""
        return self.phase is Phase.UNDECIDED and self.resume is True and not self._starts_over

    def handle(self, on_patch: Callable[[Document, Document], None] | None = None) -> Session:
        """A separate `Session` for the user's own calls. Steps treat those as another caller's.

        Its checkpoints hold the rounding error that the steps have left by then.
        """

        def note(changes: Document, info: Document) -> None:
            if "next_lr" in changes:  # The service has turned it into the optimizer's rate.
                changes = _with_rate(changes, info["optimizer"]["lr"])
            if self.phase is not Phase.FOLLOWING:
                self._patched |= {key: info[key] for key in changes}
            if on_patch:
                on_patch(changes, info)

        session = self.client.session(self.session.id, worker=self._worker_name, join=False)
        session.check_patch = lambda changes: check_narrow_floats(self.weights, changes)
        session.on_patch, session.stands_in_for = note, lambda: self.session
        session.on_metric = self._note_metric
        return session

    def count(self, *, is_binding: bool = False) -> int:
        """How many gradients, or rounds of them, the run has had.

        A worker that asks is assumed to advance its schedule to that count, so its options apply
        from then on. If the count `is_binding`, the user's loop starts there and cannot follow a
        later change, so the first step raises `Conflict` if another worker has set the run back.
        """
        if self.phase is Phase.LOADED and self._loaded:
            return self._loaded.count
        if self.phase is Phase.UNDECIDED and self._starts_over:
            return 0
        self.settle()
        session, worker = self.session, self._worker
        count = worker.catch_up(session, is_binding) if worker else count_in(session.info())
        self._require_not_lost(session.settings["step"])
        return count

    def may_set_options(self) -> bool:
        """False for a worker that has joined a running team and has not caught up with it."""
        return not self._worker or self._worker.may_set_options()

    def checkpoint(self) -> Checkpoint:
        """The state that the next step would go on from. This does not change the phase."""
        if self._loaded and self.phase in (Phase.LOADED, Phase.RESTORED):
            return self._loaded
        if self.phase is not Phase.UNDECIDED:
            self.settle()
            theirs = self._download()
            self._require_not_lost(theirs.step)
            if self._is_alone_and_settled and theirs.step != self.session.next_step:
                _log.warning(_STATE_APART, self.session.id)
            return theirs
        if not (self._starts_over or self.mismatch):
            theirs = self._download()
            if self.resume or self.weights.match(theirs.params):
                return theirs
        return Checkpoint(self.settings)

    def load(self, checkpoint: Checkpoint, *, rewind: bool = False) -> None:
        """Go on from this state, with the weights that the model has at the next step.

        Where the model holds the rounding of a value in `checkpoint.params`, that value is kept.
        A worker whose team is still training joins it instead, unless told to `rewind` it.
        """
        if self._worker and not self._worker.may_load(self.session, checkpoint, rewind):
            self._take_instead_of(checkpoint)
            self.phase = Phase.JOINED
            return
        if self._set_aside and self.weights.are_intact():
            own, updates = self._set_aside
            # The model was given the session's weights early. Put its own back, unless the session
            # is at this very checkpoint.
            if updates != checkpoint.updates or not checkpoint.has_state_of(self.checkpoint()):
                self.weights.replace(own)
        self._loaded, self._set_aside, self.phase = checkpoint, None, Phase.LOADED
        if rewind:
            self._upload(checkpoint, Phase.RESTORED)

    def edit(self, checkpoint: Checkpoint, weights: Weights | None = None) -> None:
        """Replace the state in the middle of a run. Pass `weights` to change the layout too."""
        if not self._worker or self.phase in (Phase.LOADED, Phase.RESTORED):
            self._loaded, self.weights = checkpoint, weights or self.weights
            self.phase = Phase.LOADED
        elif self.phase is Phase.JOINED and not self.weights.are_intact():
            return  # The edit belongs to weights that the next step will discard.
        elif not self._worker.has_another_edited(self.session):
            self._upload(
                self._worker.checkpoint_for_edit(self.session, checkpoint), Phase.FOLLOWING
            )
        elif self.weights.are_intact():
            feedback = self.session.feedback
            self.take()
            if not self.weights.moved:  # Keep the rounding error, as the worker that uploaded did.
                self.session.feedback = feedback
        else:
            self._send_changes()
            self.phase = Phase.FOLLOWING

    def take(self) -> None:
        """Give the model the session's weights, and go on from them."""
        if self.mismatch:
            raise self.mismatch
        self.session.receive(self.weights)
        self._loaded, self.phase = None, Phase.FOLLOWING
        if self._worker:
            self._worker.note_download()

    def adopt(self, session: Session, params: Tensors) -> None:
        """Go on from `params`, which the user has downloaded through `session`, a `handle`."""
        session.bind()
        session.stands_in_for = None
        if session.stamp == self.session.stamp:
            session.feedback = self.session.feedback
        tensors = [params[name] for name in self.weights.layout.names]
        self.weights.replace(np.concatenate(tensors, axis=None))
        self.session, self.phase = session, Phase.FOLLOWING

    def distrust_model(self) -> None:
        """Enter JOINED, so that a model that differs from the session is not uploaded to it."""
        self.phase = Phase.JOINED

    def settle(self) -> None:
        """Finish an interrupted step, unless that would undo a change made to the model since."""
        is_pending = self.phase is Phase.FOLLOWING and not self.session.is_settled
        if is_pending and self.weights.are_intact():
            self.last = self.session.finish(self.weights) or self.last

    def take_early(self) -> None:
        """With `resume=True`, take the session's weights now, ahead of a forward pass.

        Loading a checkpoint before the first step undoes this.
        """
        if self.will_take:
            self._set_aside = self.weights.refined({}), self.session.settings["updates"]
            self.take()

    def decide(self, *, has_gradient: bool = False) -> bool:
        """Apply the rule for resuming, if that has not been done.

        Returns False if the caller `has_gradient` and this replaced the weights that it was
        computed at.
        """
        if self.phase is not Phase.UNDECIDED:
            return True
        with suppress(NotFound):
            self.session.info()  # Another caller may have begun since the constructor looked.
        if self._starts_over:
            self._loaded, self.phase = Checkpoint(self.settings), Phase.LOADED
            return True
        if self.mismatch:
            raise Conflict(f"{self.mismatch.detail} {_OR_START_OVER}")
        theirs = self._fetch()
        is_held = self.weights.match(self.weights.layout.split(theirs))
        if not (is_held or self.resume):
            updates = self.session.settings["updates"]
            raise Conflict(_RESUME_UNDECIDED.format(quoted(self.session.id), updates))
        self.weights.replace(theirs)
        self.phase = Phase.FOLLOWING
        return is_held or not has_gradient or self._skip(_TAKEN_LATE)

    def flush(self) -> None:
        """Upload a loaded checkpoint now, so that the session shows it. A worker's has to wait."""
        if self.phase is Phase.LOADED and self._loaded and not self.is_shared:
            self._upload(self._loaded, Phase.RESTORED)

    def prepare(self) -> bool:
        """Make the session's weights the model's, or the reverse. Call it before each `step`.

        Returns False if the model's weights were replaced. The gradient is then of the old weights,
        and must not be sent.
        """
        worker = self._worker
        is_usual = self.phase is Phase.FOLLOWING and (self.has_stepped or not worker)
        if is_usual and self.weights.are_intact():
            return True
        if not self.decide(has_gradient=True):
            return False
        if worker and self.phase is Phase.LOADED and self._loaded:
            if not worker.may_set_back(self.session, self._loaded):
                self._take_instead_of(self._loaded)
                self.last = self._set_aside = None
                return worker.must_send_zero_weight(self.session)
        elif worker and self.phase in (Phase.JOINED, Phase.FOLLOWING):
            worker.enter(self.session, self.weights.layout)
        is_intact = self.weights.are_intact() and self.phase not in (Phase.LOADED, Phase.CHANGING)
        if not is_intact:
            if self.phase is Phase.JOINED:
                self.take()
                return self._skip(_NOT_SENT)
            if not self._loaded:
                self._send_changes()
            elif not self._upload_unless_overtaken(self._loaded):
                self.take()
                return self._skip(_OVERTAKEN)
        self._loaded, self._patched, self.phase = None, {}, Phase.FOLLOWING
        return True

    def start_early(
        self, places: Sequence[int], **options: Unpack[StepOptions]
    ) -> EarlyStep | None:
        """Begin to send the next step's gradient. Returns None if that would not pay.

        `places` are the tensors that it is expected to have, in order. Offer each to the result as
        it is computed. Nothing is applied until `step`, which sends afresh if anything differs.
        """
        if self.phase is not Phase.FOLLOWING:
            return None
        early = self.session.start_early(places, **options)
        self._early = early or self._early
        return early

    def step(self, gradient: Gathered, **options: Unpack[StepOptions]) -> StepReply:
        """Send a gradient, and update the model. Call it within a `counts_once` method."""
        session, weights = self.session, self.weights
        # Otherwise a gradient can be late, or a retry, and be answered with parameters for that.
        is_in_time = self._worker.is_in_time(session) if self._worker else session.is_settled
        self.has_stepped, self._set_aside, self._early = True, None, None
        self._in_flight = gradient.pieces, map(np.ndarray.copy, gradient.pieces)
        if self._worker:
            self.last = reply = self._worker.advance(session, weights, gradient, options)
        else:
            self.last = reply = session.advance(weights, gradient, **options)
        if reply.replaced and is_in_time and not (reply.applied or reply.restarted or reply.done):
            _log.warning(_REPLACED, session.id)
        return reply

    def send(
        self, gradient: Gathered, worker: str | int | None = None, **options: Unpack[StepOptions]
    ) -> SendReply:
        """Send a gradient without waiting, as this worker or as another. Call `take` next."""
        session = self.session if worker is None else self.session.as_worker(worker)
        self.has_stepped, self._set_aside = True, None
        return session.hand_in(gradient, **options)

    def is_unchanged_since(self, checkpoint: Checkpoint) -> bool:
        """Whether the session is still as it was when `checkpoint` was taken."""
        try:
            return bool(self.session.info()["updated_at"] == checkpoint.updated_at)
        except NotFound:
            return False

    def close(self) -> None:
        """If this is a worker, leave the team, so that the others stop waiting for it."""
        if self.team:
            self.team.close()
            with suppress(NotFound):
                self.session.leave()

    @property
    def _starts_over(self) -> bool:
        info = self.session.settings
        has_run = info["updates"] or (self.resume and info["accumulated"])
        return self.resume is False or not has_run

    @property
    def _is_alone_and_settled(self) -> bool:
        """Whether the session should be exactly where this caller left it."""
        return self.phase is Phase.FOLLOWING and self.session.is_settled and not self.is_shared

    @property
    def _shards(self) -> int:
        """Those of the session that was joined, which an import may have cut anew."""
        settings = self.settings if self.mismatch else self.session.settings
        return settings.get("shards") or 1

    def _open(self, id: str | None) -> None:
        weights = self.weights
        weights.flat[:] = weights.refined({})
        check_narrow_floats(weights, self.settings)
        create = functools.partial(
            self.client.create, id=id, worker=self._worker_name, **self.settings
        )
        if id is not None:
            try:
                self.session = create(**layout_settings(weights.layout))
            except Conflict as error:
                if self.is_shared or self.resume:
                    raise
                self.session, self.mismatch = self.client.session(id), error
                may_replace = self.resume is False or self._may_be_this_run()
                if self.session.settings["workers"] or not may_replace:
                    raise
        if id is None or not (self.mismatch or self.session.settings["has_params"]):
            try:
                self.session = create(params=weights.named, dtype=weights.layout.dtype)
            except Invalid:
                # A start outside the bounds must not leave the empty session made above.
                if id is not None and not self.session.joined:
                    self.session.delete()
                raise
            if not self.session.joined:
                self.phase = Phase.FOLLOWING
        if not self.mismatch and self.session.layout.names != weights.layout.names:
            raise Conflict(f"The session {quoted(id)} has its tensors in another order.")
        if (asked := self.settings.get("shards")) not in (None, self._shards):
            _log.warning(_KEEPS_SHARDS, id, self._shards, asked)
        self.session.bind()

    def _may_be_this_run(self) -> bool:
        """Whether a session with other settings may still be this script's own earlier run.

        The script may since have added parameters or tuned its rate, and be about to load a
        checkpoint.
        """
        info, rule = self.session.settings, self.settings.get("optimizer", "adam")
        ours, theirs = (
            {*zip(layout.names, layout.shapes, strict=True)}
            for layout in (self.weights.layout, self.session.layout)
        )
        has_same_rule = info["optimizer"]["name"] == chosen_name(rule)
        is_alike = has_same_rule and (ours <= theirs or theirs <= ours)
        return bool(is_alike and info["updates"])

    def _join(self, worker: Worker) -> None:
        if worker.starts_over(self.session, self.weights, self._fetch):
            return
        own = self.weights.refined({})
        self.take()
        updates = self.session.settings["updates"]
        self._set_aside = own, updates
        if updates:
            self.phase = Phase.JOINED

    def _take_instead_of(self, checkpoint: Checkpoint) -> None:
        """Join the team. If it is at the checkpoint's weights, the saved rounding error holds."""
        self.take()
        self.session.resume_feedback(checkpoint.entries_for(self.weights.flat))

    def _note_metric(self, report: Report) -> None:
        if self.phase is Phase.UNDECIDED and self._starts_over:
            self._baselines.append(report)

    def _require_not_lost(self, step: int) -> None:
        """A session's `step` never goes back, unless its store does."""
        if step < (own := self.session.next_step):
            raise LostData(_LOST.format(quoted(self.session.id), step, own))

    def _download(self) -> Checkpoint:
        file = self.session.checkpoint(history=False)  # The session keeps that through a restore.
        return Checkpoint.read(file).tied_to_params(self.session.layout)

    def _skip(self, warning: str) -> bool:
        _log.warning(warning, self.session.id)
        self.last = self._set_aside = None
        return False

    def _fetch(self) -> Array:
        """Download the session's weights, and go on from that step, without changing the model."""
        layout = self.weights.layout
        flat = np.empty(layout.size, layout.dtype)
        self.session.receive(InPlace(layout, list(layout.split(flat).values()), exact=False))
        return flat

    def _send_changes(self) -> None:
        """Upload the changes that something other than a step has made to the model."""
        weights, split = self.weights, self.weights.layout.split
        is_current, step = self._is_alone_and_settled, self.session.next_step
        self.phase = Phase.CHANGING
        # Other workers, or an interrupted step, may have moved the session on.
        base = weights.named if is_current else split(self._fetch())
        # The download and the upload each move this caller to the session's step, so that no later
        # step could tell that the session had gone back.
        has_gone_back = self.session.next_step < step
        changed = weights.changes_over(base)
        self.session.set_params(split(changed))
        weights.replace(changed)
        if has_gone_back or (is_current and self.session.next_step != step + bool(step)):
            _log.warning(_STATE_APART, self.session.id)

    def _upload_unless_overtaken(self, checkpoint: Checkpoint) -> bool:
        """Upload the checkpoint, or return False if another restarted worker uploaded first.

        That worker may have made updates since, which must not be undone.
        """
        step = self._worker.restarted_at_step if self._worker else None
        try:
            self._upload(replace(checkpoint, only_at_step=step), Phase.FOLLOWING)
        except StepConflict:
            return False
        return True

    def _upload(self, checkpoint: Checkpoint, phase: Phase) -> None:
        if self._early:  # The new session object will not know of it, and so not wait for it.
            self._early.cancel()
            self._early.wait_until_ended()
        weights = self.weights
        values = weights.refined(checkpoint.params)
        settings = checkpoint.settings | self._patched
        whole = replace(checkpoint.with_params(weights.layout, values), settings=settings)
        id, creation = self.session.id, with_shards(self.settings, self._shards)
        session = whole.restore(self.client, id, weights.layout, creation, self._worker_name)
        session.bind()
        for report in () if checkpoint.updates or checkpoint.ledger else self._baselines:
            session.metric(*report)
        self._baselines = []
        weights.replace(values)
        early_steps = self.early_steps
        self.session, self.mismatch, self.phase = session, None, phase
        self._early_steps_before_upload = early_steps
        self.uploaded_as = session.settings
        if self._worker:
            self._worker.note_upload()


def _with_rate(changes: Document, lr: float) -> Document:
    rule = changes.get("optimizer")
    others = {key: value for key, value in changes.items() if key != "next_lr"}
    return others | {"optimizer": (rule if isinstance(rule, dict) else {}) | {"lr": lr}}


def counts_once(
    adapter_of: Callable[[S], Adapter],
) -> Callable[[Callable[Concatenate[S, P], T]], Callable[Concatenate[S, P], T]]:
    """Decorate the method that a user calls to step, so that a retry of it counts once.

    Ctrl-C can arrive after the service has applied the step, and the user cannot tell. So until the
    method has returned, the same gradient is taken for a retry, and nothing new is sent.
    """

    def decorate(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
        @functools.wraps(method)
        def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
            adapter = adapter_of(self)
            try:
                result = method(self, *args, **kwargs)
                adapter = adapter_of(self)  # The method may have replaced the adapter.
                stepper = adapter.session.stepper
                # Ctrl-C cannot land after this: no call follows.
                stepper.status = stepper.reported()
                return result
            except BaseException:
                pieces, copies = adapter._in_flight
                pieces[:] = copies  # The caller may reuse the gradient's memory.
                raise
            finally:
                adapter._in_flight = [], ()

        return call

    return decorate
