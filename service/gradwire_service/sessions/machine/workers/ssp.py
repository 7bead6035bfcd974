from msgspec.structs import replace

from gradwire_service.sessions.machine.workers.async_ import Async
from gradwire_service.sessions.machine.workers.policy import Apply, Blocked, Placement
from gradwire_service.sessions.machine.workers.roster import Roster
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.steps import Arrival


class Ssp(Async):
    """As async, but a worker that is `max_lead` gradients ahead of the slowest must wait."""

    lets_senders_go = False

    def accept(self, ledger: Ledger, arrival: Arrival, now: float) -> Placement:
        clocks, worker = Clocks(roster := Roster(ledger, self.workers, now)), arrival.worker
        slowest, names = clocks.slowest(besides=worker)
        clock = clocks.of(worker, slowest)
        if slowest is not None and clock - slowest >= clocks.max_lead:
            return Blocked(lambda: names, roster.unseen)
        member = ledger.members.get(worker)
        was_slowest = slowest is None or (member.clock if member else 0) < slowest
        return Apply(replace(arrival, clock=clock), wake=was_slowest)

    def to_forget(self, roster: Roster, max_workers: int) -> str | None:
        """The others are measured against each live worker's clock, so that must be kept."""
        return roster.longest_gone() if len(roster.ledger.members) >= max_workers else None

    def awaited(self, roster: Roster) -> tuple[set[str], list[str]]:
        present = {name: m.clock for name, m in roster.ledger.members.items() if not m.left}
        if not present:
            return set(), []
        clocks = Clocks(roster)
        lowest, names = clocks.slowest(besides=max(present, key=present.__getitem__))
        if lowest is None:
            return set(), []
        ahead = {name for name, clock in present.items() if clock - lowest >= clocks.max_lead}
        return ahead, names if ahead else []

    def starting_clock(self, roster: Roster, worker: str) -> int:
        clocks = Clocks(roster)
        return clocks.of(worker, clocks.slowest(besides=worker)[0])


class Clocks:
    """A worker's clock counts its gradients. One that was away starts level with the slowest."""

    def __init__(self, roster: Roster) -> None:
        self._roster, self.max_lead = roster, roster.workers.max_lead or 0
        self._top = max((member.clock for member in roster.ledger.members.values()), default=0)
        # Nobody counts as further behind than the bound, however late it has come.
        self._floor = max(0, self._top - self.max_lead)

    def of(self, worker: str, slowest: int | None) -> int:
        roster, member = self._roster, self._roster.members.get(worker)
        is_in_time = roster.state(member) == "active" if member else roster.awaits_unseen()
        return max(member.clock if member else 0, self._floor, 0 if is_in_time else slowest or 0)

    def slowest(self, besides: str) -> tuple[int | None, list[str]]:
        """The lowest clock among the other workers that count, and the known ones that have it."""
        roster, ledger = self._roster, self._roster.ledger
        # A process that announced its start is not waited for once another name has its place.
        replaced = roster.surplus & ledger.roll.starts.keys()
        others = {
            name: member
            for name, member in ledger.members.items()
            if name != besides and not member.left and name not in replaced
        }
        unseen = roster.unseen - (besides not in roster.members)
        clocks = {name: max(member.clock, self._floor) for name, member in others.items()}
        # A waiting worker sends nothing, so it looks silent. Only the fastest can be waiting.
        live = {
            name: clocks[name]
            for name, member in others.items()
            if member.clock == self._top or roster.state(member) != "silent"
        }
        live_unseen = unseen > 0 and roster.awaits_unseen()
        if 1 + len(live) + unseen * live_unseen < roster.quorum:
            live, live_unseen = clocks, unseen > 0
        lowest = self._floor if live_unseen else min(live.values(), default=None)
        return lowest, sorted(name for name, clock in live.items() if clock == lowest)
