"""How joining and leaving change a team, apart from the member itself. Replay runs this too."""

from gradwire_service.sessions.annex import Team
from gradwire_service.sessions.attendance import Attendance
from gradwire_service.sessions.events import Changed, RollAction
from gradwire_service.sessions.ledger import Ledger, Member
from gradwire_service.sessions.roster import Roster
from gradwire_service.sessions.settings import Workers


def before_joining(ledger: Ledger, workers: Workers, worker: str, now: float) -> None:
    """Start a new team if the last one is gone, and put the worker level with the slowest."""
    if Roster(ledger, workers, now).is_gone("left", "silent"):
        _disband(ledger)
    roster = Roster(ledger, workers, now)
    if roster.veterans() == {worker}:  # It has restarted, so those that left may be restarting too.
        ledger.annex.team.regrouping_since = now
    clock = roster.clock_of(worker, roster.slowest(besides=worker)[0]) if workers.max_lead else 0
    ledger.members.setdefault(worker, Member(now)).clock = clock


def after_leaving(ledger: Ledger, workers: Workers, worker: str, now: float) -> None:
    roster, team = Roster(ledger, workers, now), ledger.annex.team
    if roster.is_gone("left"):
        _disband(ledger)
    elif roster.has_served(worker) and not roster.veterans():
        team.regrouping_since = now


def after_change(ledger: Ledger, workers: Workers, event: Changed) -> None:
    if (action := RollAction.within(event)) and action.kind == "regroup":
        Attendance(ledger, workers, action.worker, event.time).regroup()


def _disband(ledger: Ledger) -> None:
    """From here on, the session waits for `count` workers as a new one does."""
    ledger.annex.team = Team(ledger.step, set(ledger.members))
    ledger.first_heard_at = None
    for member in ledger.members.values():
        member.left, member.clock = True, 0
