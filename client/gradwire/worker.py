"""The rules for what one of several workers may do to the run that they share.

A worker that starts while its team is training joins it. The run is set back to a checkpoint, or
started over, only on request or once the whole team has restarted. That the others are silent is
never enough.
"""

import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gradwire.checkpoint import Checkpoint
from gradwire.client import Client
from gradwire.protocol.errors import Conflict, Forbidden, NotFound, WorkersMissing, quoted
from gradwire.protocol.layout import Array, Layout
from gradwire.session import Document, Session
from gradwire.stepping.gathering import Gathered
from gradwire.stepping.options import StepOptions
from gradwire.stepping.replies import StepReply
from gradwire.team import Roll, Team
from gradwire.weights import Weights

_JOINS = (
    "Other workers are training in the session %s, so this one goes on from their weights and "
    "state. To take them all back to a state, load it with rewind=True."
)
_WAITS = "This step waits up to %g s for %s to answer or restart, before it changes the session %s."
_NOT_ALL_BACK = (
    "The session {} is not set back, since {} neither answered nor restarted within {:g} s. {} "
    "To set it back without them, load a state with rewind=True, or delete the session."
)
_ROUND_IS_STALE = (
    "The open round of the session {} has a gradient from before this worker started, and {} "
    "neither answered nor restarted within {:g} s. Start them and step again, or load a state "
    "with rewind=True."
)
_RESTARTED_APART = (
    "All workers of the session {} have restarted, but {} did so earlier and joined the old run. "
    "Setting it back now would put them out of step. Stop them all, and then start them all."
)
_SET_BACK = "The run in the session %s is set back from %d steps to %d, for all of its workers."
_GOES_ON = (
    "All workers of the session %s have restarted without a checkpoint. They go on from its "
    "weights, but their schedulers and loops begin anew. Pass resume=False to start over, or "
    "resume=True and call catch_up."
)
_FOLLOWS = (
    "This worker joined the session %s in mid-run, so its learning rate and options are ignored "
    "and the team's latest apply. For them to count, call catch_up with its schedulers."
)
_NO_WEIGHT = (
    "Another worker gave the session %s other weights than this gradient was computed at, so it "
    "was given no weight."
)
_COUNT_IS_OLD = (
    "Another worker has set the session {} back to {} steps since catch_up returned {} here, so "
    "this worker's loop is out of step. Start this worker again; the others wait for it."
)
_NOT_IN_LOCKSTEP = (
    "These workers do not wait for one another, so a change to the optimizer's state could undo "
    "their updates. To set the whole session to a state, load it with rewind=True."
)
_MOST_NAMES = 20
_log = logging.getLogger("gradwire")


class Worker:
    """Tells an `Adapter` what its team allows. It never changes the model itself.

    Methods take the adapter's current session as an argument, since each upload replaces that
    object. A team is "in lockstep" if it is in sync mode and each round needs every worker.
    """

    def __init__(self, client: Client, session: Session, resume: bool | None) -> None:
        name = None if session.settings["workers"]["mode"] == "population" else session.worker
        created_at = session.settings["created_at"]
        self.team = None if name is None else Team(client, session.id, name, created_at)
        """None in a population, which has no roll call, and for a caller without a name."""
        self._client, self._id, self._resume = client, session.id, resume
        self._progress_at_start = session.next_step, count_in(session.settings)
        self._is_behind = False
        """Whether this worker's scheduler and loop may be at another step than the run."""
        self._has_entered = False
        """Whether this worker has joined the run, or replaced it with an upload."""
        self._has_joined = self._has_stepped = self._has_uploaded = self._has_warned = False
        self._may_rewind = self._has_wrong_weights = False
        self._caught_up_at = 0
        """The count that `catch_up` gave, until a round has this worker's gradient."""
        self._is_count_doubted = False
        self.restarted_at_step: int | None = None
        """The step at which the whole team was found to have restarted, in async and ssp modes.

        Others may train on from there at once, so this worker's upload is valid only at that step.
        """

    def starts_over(self, session: Session, weights: Weights, fetch: Callable[[], Array]) -> bool:
        """Whether a new adapter keeps the model's weights. This does not change the session yet."""
        has_run = bool(count_in(session.settings))
        self._is_behind = has_run
        if self._resume is not False or not self.team:
            return False
        if has_run:
            return self.may_load(session, Checkpoint({}), rewind=False)
        if weights.match(weights.layout.split(fetch())):
            return False
        # The session has other weights. Either the first worker of this launch uploaded them, or
        # they are left over from an earlier launch.
        roll = self.team.call(until=lambda roll: roll.first != "silent")
        return roll.first != "alive" and roll.team != "training"

    def may_load(self, session: Session, checkpoint: Checkpoint, rewind: bool) -> bool:
        """Whether to compute the next gradient at this checkpoint. If not, join the team."""
        self._may_rewind, count = rewind, _count_of(session)
        if rewind:
            self._note_set_back(count, checkpoint)
        elif count and (not (team := self._team_to_ask()) or _is_training(team)):
            self._join(checkpoint.count == count, _JOINS, self._id)
            return False
        if self._has_joined and (team := self._team_to_ask()):
            team.withdraw()
            self._has_entered = self._has_joined = False
        return True

    def may_set_back(self, session: Session, checkpoint: Checkpoint) -> bool:
        """Whether to upload this checkpoint. If not, join the team.

        It waits for the others to restart, for as long as a round would wait for them.
        """
        self.restarted_at_step = None
        if self._may_rewind or not (count := _count_of(session)):
            self._note_set_back(0, checkpoint)
            return True
        roll = self._await_restarts(session, team) if (team := self._team_to_ask()) else None
        if team and roll and roll.team == "restarted":
            if roll.followers:
                raise Conflict(_RESTARTED_APART.format(quoted(self._id), _listed(roll.followers)))
            info = session.info()
            if (roll := team.regroup()).role == "founder" and roll.team == "restarted":
                if info["workers"]["mode"] != "sync":
                    self.restarted_at_step = info["step"]
                self._note_set_back(count_in(info), checkpoint)
                return True
        warning = _JOINS % self._id
        if roll and roll.team == "unknown":
            missing = roll.silent + roll.gone
            facts = quoted(self._id), _listed(missing), _timeout_of(session)
            if _is_lockstep(session):
                advice = "Start them, and step again."
                raise WorkersMissing(_NOT_ALL_BACK.format(*facts, advice), missing=missing)
            warning = _NOT_ALL_BACK.format(*facts, "This worker goes on from its weights.")
        self._join(checkpoint.count == count, "%s", warning)
        return False

    def must_send_zero_weight(self, session: Session) -> bool:
        """Note that the gradient is of the wrong weights. Returns whether to send it anyway.

        A round in lockstep cannot close without it, so there it is sent with weight 0.
        """
        self._has_wrong_weights = _is_lockstep(session)
        return self._has_wrong_weights

    def enter(self, session: Session, layout: Layout) -> None:
        """Tell the team that this worker goes on with the run. Call it before the first gradient.

        If the whole team has restarted, an open round with gradients of the old processes is
        cancelled.
        """
        if self._has_entered or not (team := self.team):
            return
        has_run, is_lockstep = bool(self._progress_at_start[1]), _is_lockstep(session)
        roll = team.call() if has_run else team.look()
        if is_lockstep and roll.is_round_stale:
            seconds = _timeout_of(session)
            roll = team.call(until=lambda roll: not roll.is_round_stale, seconds=seconds)
            if roll.is_round_stale and roll.team == "unknown":
                missing = roll.silent + roll.gone
                detail = _ROUND_IS_STALE.format(quoted(self._id), _listed(missing), seconds)
                raise WorkersMissing(detail, missing=missing)
        if roll.team == "restarted" and (has_run or roll.is_round_stale):
            roll = team.regroup()
            # Restoring the session's own checkpoint cancels the round, and changes nothing else.
            # A worker's token cannot, so there an old gradient stands, as after a single restart.
            if is_lockstep and roll.is_round_stale:
                with suppress(Forbidden):
                    file = Checkpoint.read(session.checkpoint(history=False)).file(layout)
                    self._client.restore(file, id=self._id, replace=True)
        if has_run:
            self._announce(team)
        self._has_entered = True

    def catch_up(self, session: Session, is_binding: bool) -> int:
        """The count that this worker's loop goes on from. Its options count from now on."""
        count = count_in(session.info())
        if self._is_behind and self._has_joined and self.team:
            self.team.join(is_caught_up=True)
        self._is_behind = False
        # The round of the weights that this worker took may have been closed by a gradient from its
        # previous process. Its first step then belongs to that round, and only brings it up to
        # date.
        is_round_over = (
            self._progress_at_start == (session.next_step, count - 1) and not self._has_stepped
        )
        count -= is_round_over and _is_lockstep(session)
        if is_binding:
            self._caught_up_at, self._is_count_doubted = 0 if self._has_stepped else count, False
        return count

    def may_set_options(self) -> bool:
        """False, with one warning, for a worker that joined in mid-run and has not caught up."""
        if self._is_behind and self._has_joined and self._has_stepped and not self._has_warned:
            self._has_warned = True
            _log.warning(_FOLLOWS, self._id)
        return not (self._is_behind and self._has_joined)

    def is_in_time(self, session: Session) -> bool:
        """Whether the next gradient cannot be late: the round waits for it, and it is no retry."""
        return self._has_stepped and session.is_settled and _is_lockstep(session)

    def has_another_edited(self, session: Session) -> bool:
        """Whether another worker has already uploaded this step's edit of the state.

        All workers make the same edit, and a second upload would apply it twice.
        """
        if session.info()["updates"] and not _is_lockstep(session):
            raise Conflict(_NOT_IN_LOCKSTEP)
        return bool(self.team and self.team.look().restored_at_step > session.next_step)

    def checkpoint_for_edit(self, session: Session, checkpoint: Checkpoint) -> Checkpoint:
        """What to upload for an edit. A worker that is behind keeps the team's options."""
        if not self._is_behind:
            return checkpoint
        theirs = {key: session.settings[key] for key in ("optimizer", "groups")}
        return replace(checkpoint, settings=checkpoint.settings | theirs)

    def note_upload(self) -> None:
        self._has_uploaded = self._has_entered = True
        self._caught_up_at = 0

    def note_download(self) -> None:
        self._has_wrong_weights = False

    def advance(
        self, session: Session, weights: Weights, gradient: Gathered, options: StepOptions
    ) -> StepReply:
        """Send a gradient, and again whenever another worker's upload cancels its round."""
        if self._is_count_doubted:
            self._require_count_holds(session)
        is_first, workers = not self._has_stepped, session.settings["workers"]
        self._has_stepped, self._may_rewind = True, False
        # Another worker's upload may cancel this round. This worker must then resend, since
        # skipping the round would put its loop a step ahead of the others'.
        must_take_part = (self._has_uploaded and workers["mode"] == "sync") or (
            is_first and not self._has_joined and _is_lockstep(session)
        )
        computed_at = zlib.crc32(weights.memory) if must_take_part else None
        zero_weight: StepOptions = {**options, "weight": 0}
        sent = zero_weight if self._has_wrong_weights else options
        feedback = session.feedback
        reply = session.advance(weights, gradient, **sent)
        if self._caught_up_at and reply.replaced and not reply.applied and _is_lockstep(session):
            self._require_count_holds(session)
        self._caught_up_at = 0
        # A worker that loads its state before its model uploads twice.
        for _ in range(2 * (workers.get("count") or 1)):
            if reply.applied or not reply.replaced or reply.restarted:
                break
            if must_take_part and not self._has_wrong_weights:
                sent = options if zlib.crc32(weights.memory) == computed_at else zero_weight
            elif weights.moved:
                break
            session.report()
            if sent is options:  # The upload left the weights as they were, so the error holds.
                session.feedback = feedback
            elif not self._has_wrong_weights:
                weights.note_dropped_gradient()
            reply = session.advance(weights, gradient, **sent)
        if sent is zero_weight and not self._has_wrong_weights:
            _log.warning(_NO_WEIGHT, self._id)
        self._has_uploaded = self._has_wrong_weights = False
        if self._is_behind and self._has_joined and self.team:
            if is_first:  # The rest of the team may have restarted while this step waited.
                self._note_role(self.team.look())
            if any(options.get(key) is not None for key in ("lr", "optimizer", "groups")):
                self.may_set_options()
        return reply

    def _require_count_holds(self, session: Session) -> None:
        """A worker with no checkpoint, as with a worker's token, can catch up before a set-back."""
        count = count_in(session.info())
        self._is_count_doubted = count < self._caught_up_at
        if self._is_count_doubted:
            session.report()
            raise Conflict(_COUNT_IS_OLD.format(quoted(self._id), count, self._caught_up_at))

    def _team_to_ask(self) -> Team | None:
        """The team, or None once this worker has stepped and so knows that the run goes on."""
        return None if self._has_stepped else self.team

    def _await_restarts(self, session: Session, team: Team) -> Roll:
        if (roll := team.call_after_restarts()).team == "unknown":
            seconds = _timeout_of(session)
            _log.warning(_WAITS, seconds, _listed(roll.silent + roll.gone), self._id)
            roll = team.call_after_restarts(seconds)
        return team.await_withdrawals(roll)

    def _join(self, is_caught_up: bool, warning: str, *facts: object) -> None:
        _log.warning(warning, *facts)
        if team := self._team_to_ask():
            self._is_behind = not is_caught_up
            roll = team.join(is_caught_up=is_caught_up)
            self._is_behind &= roll.role != "founder"
            self._has_entered = self._has_joined = True

    def _announce(self, team: Team) -> None:
        roll = team.join(is_caught_up=not self._is_behind)
        self._has_joined = roll.role != "founder"
        self._note_role(roll)

    def _note_role(self, roll: Roll) -> None:
        if roll.role == "founder":
            if self._is_behind and self._resume is None:
                _log.warning(_GOES_ON, self._id)
            self._is_behind = False

    def _note_set_back(self, count: int, checkpoint: Checkpoint) -> None:
        if count > checkpoint.count:
            _log.warning(_SET_BACK, self._id, count, checkpoint.count)
        if self._is_behind and self._has_joined and self.team:
            self.team.join(is_caught_up=True)
        self._is_behind = False


def count_in(info: Document) -> int:
    """How many gradients, or rounds of them, a session's description shows."""
    return int(info["updates"] * info["accumulate"] + info["accumulated"])


def _count_of(session: Session) -> int:
    try:
        return count_in(session.info())
    except NotFound:
        return 0


def _is_training(team: Team) -> bool:
    return team.call_after_restarts().team == "training"


def _is_lockstep(session: Session) -> bool:
    workers = session.settings["workers"]
    return bool(workers["mode"] == "sync" and workers["quorum"] == workers["count"])


def _timeout_of(session: Session) -> float:
    return float(session.settings["workers"]["timeout_seconds"])


def _listed(names: list[str]) -> str:
    shown = [*map(quoted, names[:_MOST_NAMES]), *["others"] * (len(names) > _MOST_NAMES)]
    return ", ".join(shown) or "the other workers"
