from msgspec.structs import replace

from gradwire_service.sessions.machine.workers.policy import Apply, Placement, TeamPolicy
from gradwire_service.sessions.machine.workers.roster import Roster
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.steps import Arrival

_POWERS = {"inverse": 1.0, "inverse_sqrt": 0.5}


class Async(TeamPolicy):
    """Each gradient is applied as it comes, scaled down or declined if it is stale."""

    gives_deltas = False
    lets_senders_go = True
    duplex = "params"

    def place(self, ledger: Ledger, arrival: Arrival, stamp: str | None, now: float) -> Placement:
        staleness = ledger.staleness(arrival.step, self.settings.accumulate)
        scale = float((1 + staleness) ** -_POWERS.get(self.workers.staleness_scaling or "", 0.0))
        return super().place(ledger, replace(arrival, staleness=staleness, scale=scale), stamp, now)

    def too_late(self, ledger: Ledger, arrival: Arrival) -> str | None:
        if (bound := self.workers.max_staleness) is None or (arrival.staleness or 0) <= bound:
            return None
        return f"This gradient is {arrival.staleness} updates old, and max_staleness is {bound}."

    def accept(self, ledger: Ledger, arrival: Arrival, now: float) -> Placement:
        return Apply(arrival)

    def to_forget(self, roster: Roster, max_workers: int) -> str | None:
        """Nobody is waited for, so any name can go."""
        if len(members := roster.ledger.members) < max_workers:
            return None
        return roster.longest_gone() or roster.heard_longest_ago(members)
