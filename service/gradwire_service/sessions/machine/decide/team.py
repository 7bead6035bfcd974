"""Workers that join, leave or act in the roll call."""

from msgspec.structs import replace

from gradwire.protocol.errors import Invalid, NotFound, quoted, suggestion
from gradwire_service.sessions.config.limits import Limits
from gradwire_service.sessions.config.workers import Workers
from gradwire_service.sessions.machine.commands import (
    ActInRoll,
    Answer,
    Commit,
    Decision,
    Join,
    Leave,
    Now,
)
from gradwire_service.sessions.machine.decide.edits import at
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.views import Document
from gradwire_service.sessions.machine.workers.attendance import Attendance
from gradwire_service.sessions.machine.workers.roll_call import ROLE_AFTER
from gradwire_service.sessions.machine.workers.roster import Roster
from gradwire_service.sessions.records import events
from gradwire_service.sessions.records.repeats import RequestKey
from gradwire_service.sessions.records.steps import Outcome
from gradwire_service.sessions.records.team import RollAction

_ABANDONED = "The workers of this round gave it up and left, so its gradients were dropped."
_DONE = Answer(lambda: None)


def join(state: State, command: Join, now: Now) -> Decision:
    worker, limits, key = command.worker, command.limits, command.key
    if state.ledger.repeats.first_reply(key):
        return _DONE
    roster = Roster(state.ledger, _workers(state, worker, limits), now.steady)
    if not state.setup.policy.has_team:
        return _DONE
    if roster.is_round_abandoned():
        return _drop_round(state, now)
    if roster.is_changed_by_joining(worker):
        joined = Commit(events.Joined(worker, **at(state, now, key)), True, lambda _: None)
        return _make_room(state, roster, worker, limits, now) or joined
    return _remember(state, key, now) if key else _DONE


def leave(state: State, command: Leave, now: Now) -> Decision:
    ledger, worker, limits, key = state.ledger, command.worker, command.limits, command.key
    is_resend = ledger.repeats.first_reply(key)
    roster = Roster(ledger, _workers(state, worker, limits), now.steady)
    if not state.setup.policy.has_team:
        return _DONE
    if not is_resend:
        if roster.is_changed_by_leaving(worker):
            left = Commit(events.Left(worker, **at(state, now, key)), wake=True)
            return _make_room(state, roster, worker, limits, now) or left
        if worker not in ledger.members and roster.workers.count:
            known = suggestion(worker, ledger.members)
            raise NotFound(f"There is no worker {quoted(worker)}; {known}")
        if key:
            return _remember(state, key, now)
    return _drop_round(state, now) if roster.is_round_abandoned() else _DONE


def admit_worker(state: State, worker: str, limits: Limits, now: Now) -> Commit | None:
    """A step from a worker that is new, or that had left, is its joining too."""
    member = state.ledger.members.get(worker)
    if member and not member.left:
        return None
    roster = Roster(state.ledger, _workers(state, worker, limits), now.steady)
    if forgetting := _make_room(state, roster, worker, limits, now):
        return forgetting
    has_places = state.setup.policy.has_team and roster.workers.count
    if has_places and roster.is_changed_by_joining(worker):
        return Commit(events.Joined(worker, **at(state, now)), wake=True)
    return None


def act_in_roll(state: State, command: ActInRoll, now: Now) -> Decision:
    """A process that was replaced changes nothing, and nor does a late copy of its request."""
    action, limits, worker, key = command.action, command.limits, command.action.worker, command.key

    def reply(after: State) -> Document:
        return show_roll(after, worker, action.token, limits, now)

    seen = reply(state)
    may_act = seen["is_current"] and seen["role"] != "founder"
    is_news = {
        "start": not seen["is_current"],
        "call": may_act,
        "answer": seen["is_called"],
        "regroup": may_act and seen["team"] == "restarted",
    } | {kind: may_act and seen["role"] != role for kind, role in ROLE_AFTER.items()}
    if state.ledger.repeats.first_reply(key):
        return Answer(lambda: seen)
    if not is_news[action.kind]:
        return _remember(state, key, now) if key and seen["is_current"] else Answer(lambda: seen)
    # Without a `count` to size the roll by, each start takes one of `max_workers` places.
    workers = _workers(state, worker, limits)
    if not workers.count and worker not in state.ledger.members:
        joined = Commit(events.Joined(worker, **at(state, now)), wake=True)
        roster = Roster(state.ledger, workers, now.steady)
        return _make_room(state, roster, worker, limits, now) or joined
    return replace(_acted(state, action, now, key), reply=reply)


def answer_for(state: State, worker: str, now: Now) -> Commit | None:
    roll = state.ledger.roll
    if not roll.is_calling(worker):
        return None
    return _acted(state, RollAction(worker, roll.starts[worker].token, "answer"), now)


def show_roll(state: State, worker: str, token: str, limits: Limits, now: Now) -> Document:
    workers = _workers(state, worker, limits)
    if not state.setup.policy.has_team:
        raise Invalid("A population has no roll call. Its clients just load the params and send.")
    return Attendance(state.ledger, workers, worker, now.steady).shown_to(token)


def _acted(state: State, action: RollAction, now: Now, key: RequestKey | None = None) -> Commit:
    unchanged = state.setup.stored_settings, state.ledger.progress
    event = events.RollActed(action, *unchanged, **at(state, now, key))
    return Commit(event, wake=action.kind in ("start", "call"))


def _make_room(state: State, roster: Roster, name: str, limits: Limits, now: Now) -> Commit | None:
    """Forget an old name for a new one, as the policy says, or refuse the new one at the limit."""
    members = state.ledger.members
    if name not in members:
        if gone := state.setup.policy.to_forget(roster, limits.max_workers):
            return Commit(events.Left(gone, True, **at(state, now)))
        limits.check("max_workers", len(members) + 1, "The number of workers")
    return None


def _drop_round(state: State, now: Now) -> Commit:
    """Left open, it would be closed by the next run's first worker, who would get a step ahead."""
    outcome = Outcome("dropped", state.ledger.progress, reason=_ABANDONED)
    return Commit(events.Closed(outcome, step=state.ledger.step + 1, time=now.wall), wake=True)


def _remember(state: State, key: RequestKey, now: Now) -> Commit:
    """Store the key of a request that changes nothing now, since a late copy of it might."""
    unchanged = state.setup.stored_settings, state.ledger.progress
    return Commit(events.Changed(*unchanged, **at(state, now, key)))


def _workers(state: State, worker: str, limits: Limits) -> Workers:
    """The `workers` setting, once it is known that there is one and that the name is allowed."""
    if (workers := state.setup.settings.workers) is None:
        raise NotFound("This session has no workers.")
    limits.check("max_name_length", len(worker), "The worker's name")
    return workers
