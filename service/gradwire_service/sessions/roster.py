"""Who a session's workers are, and who must be waited for. No I/O, and the time is given."""

from typing import Literal

from gradwire_service.sessions.ledger import Ledger, Member
from gradwire_service.sessions.settings import Workers


class Roster:
    def __init__(self, ledger: Ledger, workers: Workers, now: float) -> None:
        self._ledger, self._workers, self._now = ledger, workers, now
        count = workers.count or 0
        self.unseen = max(0, count - len(ledger.members))
        present = sum(member.in_round or not member.left for member in ledger.members.values())
        self.count = max(1, min(count, present + self.unseen))
        self.quorum = max(1, workers.fewest - (count - self.count))

    def state(self, member: Member) -> Literal["active", "waiting", "silent", "left"]:
        if member.left:
            return "left"
        if member.in_round:
            return "waiting"
        # After a long pause all are past the timeout; only missing a round shows who is gone.
        answered = member.receipt and member.receipt.step
        kept_up = self._workers.mode == "sync" and answered == self._ledger.step
        return "silent" if self._timed_out(member.heard_at) and not kept_up else "active"

    def missing(self) -> list[str]:
        """The known workers that the open round lacks and still waits for."""
        if not self._ledger.round:
            return []
        awaited = ["active"] if len(self._ledger.round) >= self.quorum else ["active", "silent"]
        return sorted(n for n, m in self._ledger.members.items() if self.state(m) in awaited)

    def round_closes_at(self) -> float | None:
        """When the open round is due, or None while it lacks a quorum."""
        arrivals = self._ledger.round
        if len(arrivals) < self.quorum:
            return None
        awaits_unseen = self._awaits_unseen() or (self.unseen and not self._ledger.updates)
        if len(arrivals) >= self.count or not (awaits_unseen or self.missing()):
            return self._now
        graced = arrivals[self.quorum - 1].time + self._workers.grace
        return min(graced, arrivals[0].time + self._workers.timeout_seconds)

    def slowest(self, besides: str) -> tuple[int | None, list[str]]:
        """The lowest clock among the other workers that count, and the known ones that have it."""
        others = {n: m for n, m in self._ledger.members.items() if n != besides and not m.left}
        unseen = self.unseen - (besides not in self._ledger.members)
        live = {n: m.clock for n, m in others.items() if self.state(m) != "silent"}
        live_unseen = unseen > 0 and self._awaits_unseen()
        if 1 + len(live) + unseen * live_unseen < self.quorum:
            live, live_unseen = {n: m.clock for n, m in others.items()}, unseen > 0
        lowest = 0 if live_unseen else min(live.values(), default=None)
        return lowest, sorted(name for name, clock in live.items() if clock == lowest)

    def ahead(self) -> tuple[set[str], list[str]]:
        """In ssp, the workers whose next gradient must wait, and the known ones it waits for."""
        members, bound = self._ledger.members, self._workers.max_lead
        clocks = {name: m.clock for name, m in members.items() if self.state(m) == "active"}
        if bound is None or not clocks:
            return set(), []
        lowest, names = self.slowest(besides=max(clocks, key=clocks.__getitem__))
        ahead = {n for n, clock in clocks.items() if lowest is not None and clock - lowest >= bound}
        return ahead, names if ahead else []

    def clock_of(self, worker: str, slowest: int | None) -> int:
        member = self._ledger.members.get(worker)
        if member and self.state(member) == "active":
            return member.clock
        if member is None and self._awaits_unseen():
            return 0
        return max(member.clock if member else 0, slowest or 0)

    def longest_gone(self) -> str | None:
        gone = [n for n, m in self._ledger.members.items() if self._can_forget(m)]
        return min(gone, key=lambda name: self._ledger.members[name].heard_at, default=None)

    def _can_forget(self, member: Member) -> bool:
        return not member.in_round and self.state(member) in ("silent", "left")

    def _awaits_unseen(self) -> bool:
        first = self._ledger.first_heard_at
        return self.unseen > 0 and (first is None or not self._timed_out(first))

    def _timed_out(self, heard_at: float) -> bool:
        return self._now >= heard_at + self._workers.timeout_seconds
