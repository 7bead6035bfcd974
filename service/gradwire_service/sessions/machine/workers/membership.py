"""How the workers' comings and goings change a ledger. `apply` calls these on its own copy."""

from typing import Any

from msgspec.structs import replace

from gradwire_service.sessions.machine.workers import roll_call
from gradwire_service.sessions.machine.workers.policy import TeamPolicy
from gradwire_service.sessions.machine.workers.roster import Roster
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.steps import Arrival, Receipt
from gradwire_service.sessions.records.team import Member, Team


def record_arrival(
    ledger: Ledger, arrival: Arrival, receipt: Receipt | None = None, **changes: Any
) -> None:
    _welcome(ledger, arrival.worker, arrival.time, latest=arrival, receipt=receipt, **changes)
    roll_call.note_sent(ledger.roll, arrival.worker)


def count_gradient(ledger: Ledger, worker: str, receipt: Receipt) -> None:
    member = ledger.members[worker]
    ledger.members[worker] = replace(member, gradients=member.gradients + 1, receipt=receipt)
    ledger.team.newcomers.pop(worker, None)
    ledger.team.regrouping_since = None


def join(ledger: Ledger, policy: TeamPolicy, worker: str, now: float) -> None:
    """If the last team is gone, the worker starts a new one."""
    if Roster(ledger, policy.workers, now).is_gone("left", "silent"):
        _disband(ledger)
    roster = Roster(ledger, policy.workers, now)
    if roster.veterans() == {worker}:  # It has restarted, so those that left may be restarting too.
        ledger.team.regrouping_since = now
    _welcome(ledger, worker, now, clock=policy.starting_clock(roster, worker))
    ledger.team.newcomers[worker] = ledger.step


def leave(ledger: Ledger, policy: TeamPolicy, worker: str, now: float) -> None:
    team, member = ledger.team, ledger.members.get(worker, Member(now))
    ledger.members[worker], team.left_at = replace(member, left=True), ledger.step
    roll_call.note_left(ledger.roll, worker)
    if worker in team.former:  # The new team stops waiting for it, though it never served there.
        team.former.remove(worker)
        team.newcomers[worker] = ledger.step
    roster = Roster(ledger, policy.workers, now)
    if roster.is_gone("left"):
        _disband(ledger)
    elif roster.has_served(worker) and not roster.veterans():
        team.regrouping_since = now


def forget(ledger: Ledger, policy: TeamPolicy, worker: str) -> None:
    # Its resend could no longer be told from a new gradient, so it must count as late. In a
    # population, it does so anyway.
    if (latest := ledger.members.pop(worker).latest) and policy.has_team:
        ledger.replaced_at = max(ledger.replaced_at, min(latest.step + 1, ledger.step))
    ledger.team.former.discard(worker)
    ledger.team.newcomers.pop(worker, None)
    ledger.roll.starts.pop(worker, None)


def set_clock_back(ledger: Ledger, now: float) -> None:
    """Move times that are now in the future, or waits would last until the clock got there."""
    for name, member in ledger.members.items():
        if member.heard_at > now:
            ledger.members[name] = replace(member, heard_at=now)
    ledger.round = [replace(arrival, time=min(arrival.time, now)) for arrival in ledger.round]
    ledger.first_heard_at = ledger.first_heard_at and min(ledger.first_heard_at, now)
    team = ledger.team
    team.regrouping_since = team.regrouping_since and min(team.regrouping_since, now)


def _welcome(ledger: Ledger, worker: str, now: float, **changes: Any) -> None:
    member = ledger.members.get(worker) or Member(now)
    ledger.members[worker] = replace(member, heard_at=now, left=False, **changes)
    ledger.team.former.discard(worker)
    if ledger.first_heard_at is None:
        ledger.first_heard_at = now


def _disband(ledger: Ledger) -> None:
    """From here on, the session waits for `count` workers as a new one does."""
    ledger.team, ledger.first_heard_at = Team(ledger.step, set(ledger.members)), None
    ledger.members = {name: replace(m, left=True, clock=0) for name, m in ledger.members.items()}
