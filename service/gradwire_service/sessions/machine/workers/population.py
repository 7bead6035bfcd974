from gradwire_service.sessions.config.workers import Workers
from gradwire_service.sessions.machine.workers.policy import Blocked, Decline, Placement
from gradwire_service.sessions.machine.workers.roster import MemberState, Roster
from gradwire_service.sessions.machine.workers.sync import Sync
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.steps import Arrival
from gradwire_service.sessions.records.team import Member

_ROUNDS_REMEMBERED = 2
"""The open round and the one before, whose clients may still resend or wait for their reply."""


class Population(Sync):
    """Rounds of whichever clients come first. Nobody holds a place, or is waited for by name.

    Only a gradient for the open round is ever used, and its sender is remembered until that round
    has closed. So a resend cannot count twice, however soon its name is forgotten.
    """

    duplex = None
    has_team = False
    lets_senders_go = True
    history_counts_rounds = True

    def roster(self, ledger: Ledger, now: float) -> Roster:
        return _RecentClients(ledger, self.workers, now)

    def place(self, ledger: Ledger, arrival: Arrival, stamp: str | None, now: float) -> Placement:
        placement = super().place(ledger, arrival, stamp, now)
        if isinstance(placement, Decline):  # It stays late, so there is nothing to remember.
            return Decline(arrival, placement.reason, is_stored=False)
        return placement

    def round_closes_at(self, ledger: Ledger, now: float) -> float | Blocked:
        workers, arrivals = self.workers, ledger.round
        if len(arrivals) < workers.fewest:
            return Blocked(list, workers.fewest - len(arrivals))
        if len(arrivals) >= self._count:
            return now
        graced = arrivals[workers.fewest - 1].time + workers.grace
        return min(graced, arrivals[0].time + workers.timeout_seconds)

    def is_round_overdue(self, ledger: Ledger, now: float) -> bool:
        due = self.round_closes_at(ledger, now)
        return not isinstance(due, Blocked) and due <= now

    def to_forget(self, roster: Roster, max_workers: int) -> str | None:
        members = roster.ledger.members
        if len(members) < min(_ROUNDS_REMEMBERED * self._count, max_workers):
            return None
        return roster.heard_longest_ago(members)

    def awaited(self, roster: Roster) -> tuple[set[str], list[str]]:
        return set(), []

    @property
    def _count(self) -> int:
        assert self.workers.count
        return self.workers.count


class _RecentClients(Roster):
    """The open round's places are for anyone, so `unseen` counts those that are still free."""

    def __init__(self, ledger: Ledger, workers: Workers, now: float) -> None:
        super().__init__(ledger, workers, now)
        self.unseen = max(0, (workers.count or 0) - len(ledger.round))

    def state(self, member: Member) -> MemberState:
        return "waiting" if member.in_round else "away"
