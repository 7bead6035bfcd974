"""How the roll call changes a ledger. `apply` calls these on its own copy."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from gradwire_service.sessions.config.workers import Workers
from gradwire_service.sessions.machine.workers.attendance import Attendance
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.steps import Arrival
from gradwire_service.sessions.records.team import Role, Roll, RollAction, Start

ROLE_AFTER: dict[str, Role] = {"join": "peer", "follow": "follower", "withdraw": "undecided"}
_SPARE_STARTS = 64
"""So many are kept of names that are not members, or the team's `count` if that is more."""


def act(ledger: Ledger, workers: Workers, action: RollAction, now: float) -> None:
    roll, worker = ledger.roll, action.worker
    match action.kind:
        case "start":
            _start(ledger, action, workers.count or 0)
        case "call":
            roll.clock += 1
            roll.called_at, roll.answered_by = roll.clock, ""
            _edit(roll, worker, called_at=roll.clock, heard_at=roll.clock)
        case "answer":
            _hear(roll, worker)
        case "regroup":  # Those that have restarted become the team, and all others former.
            restarted = Attendance(ledger, workers, worker, now).restarted
            for name in sorted(ledger.members.keys() | roll.starts.keys()):
                roll.starts.setdefault(name, Start(stage="served"))
                _edit(roll, name, role="founder" if name in restarted else "former")
        case kind:
            _edit(roll, worker, role=ROLE_AFTER[kind])


def note_sent(roll: Roll, worker: str) -> None:
    if start := roll.starts.get(worker):
        _edit(roll, worker, stage="served" if start.stage == "served" else "sent", has_left=False)
        _hear(roll, worker)


def note_used(roll: Roll, arrivals: Sequence[Arrival]) -> None:
    roll.options = roll.options_for(arrivals)
    for arrival in arrivals:
        # A gradient from before a worker's start says nothing of its present process.
        if (start := roll.starts.get(arrival.worker)) and start.stage == "sent":
            _edit(roll, arrival.worker, stage="served")


def note_left(roll: Roll, worker: str) -> None:
    if start := roll.starts.get(worker):
        # Whoever takes the name next may announce no start, and must not count as a follower.
        _edit(roll, worker, has_left=True, role="peer" if start.role == "follower" else start.role)


def _start(ledger: Ledger, action: RollAction, count: int) -> None:
    roll, worker = ledger.roll, action.worker
    roll.clock += 1
    roll.first_token = roll.first_token or action.token
    roll.starts.pop(worker, None)  # They are kept in order of age.
    roll.starts[worker] = Start(action.token, started_at=roll.clock, heard_at=roll.clock)
    if roll.answered_by == worker:
        roll.answered_by = ""
    never_stepped = [name for name in roll.starts if name not in ledger.members]
    for name in never_stepped[: -max(count, _SPARE_STARTS)]:
        del roll.starts[name]


def _hear(roll: Roll, worker: str) -> None:
    start = roll.starts.get(worker, Start())
    role = "undecided" if start.role == "former" else start.role
    _edit(roll, worker, heard_at=roll.clock, role=role)
    if start.stage == "served" and roll.called_at:
        roll.answered_by = worker


def _edit(roll: Roll, worker: str, **changes: Any) -> None:
    if worker in roll.starts:
        roll.starts[worker] = replace(roll.starts[worker], **changes)
