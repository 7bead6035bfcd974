from collections.abc import Set
from functools import partial
from typing import ClassVar

from gradwire_service.sessions.machine.workers.policy import Blocked, Duplex, Hold, TeamPolicy
from gradwire_service.sessions.machine.workers.roster import Roster
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.steps import Arrival

_SPARE_NAMES = 64
"""So many are remembered beyond two rounds' worth, since each one slows every step a little."""


class Sync(TeamPolicy):
    """Gradients wait in a round, which closes with all the workers or, later, with a quorum."""

    holds_rounds = True
    duplex: ClassVar[Duplex | None] = "round"

    def too_late(self, ledger: Ledger, arrival: Arrival) -> str | None:
        if arrival.step < ledger.step:
            return f"The round of step {arrival.step} closed before this gradient came."
        return None

    def accept(self, ledger: Ledger, arrival: Arrival, now: float) -> Hold:
        return Hold(arrival)

    def round_closes_at(self, ledger: Ledger, now: float) -> float | Blocked:
        workers, arrivals, team = self.workers, ledger.round, ledger.team
        roster, since = Roster(ledger, workers, now), team.regrouping_since
        if len(arrivals) < roster.quorum:
            return Blocked(partial(_missing, roster), roster.unseen)
        # Workers that start again, or that leave after each round, come back one by one.
        is_short = roster.count < (workers.count or 0)
        if is_short and since is not None and not roster.timed_out(since):
            return since + workers.timeout_seconds
        is_first_round = not ledger.updates or ledger.step == team.formed_at
        awaits_unseen = roster.awaits_unseen() or (roster.unseen and is_first_round)
        if len(arrivals) >= roster.count or not (awaits_unseen or _missing(roster)):
            return now
        graced = arrivals[roster.quorum - 1].time + workers.grace
        return min(graced, arrivals[0].time + workers.timeout_seconds)

    def is_whole_round(self, ledger: Ledger, senders: Set[str], now: float) -> bool:
        roster = Roster(ledger, self.workers, now)
        if len(senders) >= roster.count:
            return True
        awaits_others = roster.awaits_unseen() or any(
            name not in senders and roster.state(member) == "active"
            for name, member in ledger.members.items()
            if name not in roster.surplus
        )
        return len(senders) >= roster.quorum and not awaits_others

    def to_forget(self, roster: Roster, max_workers: int) -> str | None:
        """Any name outside the open round can go, since a resend of its gradient is late."""
        members = roster.ledger.members
        if len(members) < min(2 * (self.workers.count or 0) + _SPARE_NAMES, max_workers):
            return None
        unplaced = roster.heard_longest_ago(roster.without_a_place())
        return unplaced or roster.longest_gone() or roster.heard_longest_ago(members)

    def awaited(self, roster: Roster) -> tuple[set[str], list[str]]:
        return set(), _missing(roster) if roster.ledger.round else []


def _missing(roster: Roster) -> list[str]:
    """The known workers that the open round lacks and still waits for."""
    is_short = len(roster.ledger.round) < roster.quorum
    return sorted(
        name
        for name, member in roster.ledger.members.items()
        if name not in roster.surplus
        and ((state := roster.state(member)) == "active" or (state == "silent" and is_short))
    )
