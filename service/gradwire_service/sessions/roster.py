"""Who a session's workers are, and who must be waited for. No I/O, and the time is given."""

from functools import cached_property
from typing import Literal

from gradwire_service.sessions.ledger import Ledger, Member
from gradwire_service.sessions.settings import Workers


class Roster:
    def __init__(self, ledger: Ledger, workers: Workers, now: float) -> None:
        self._ledger, self._workers, self._now = ledger, workers, now
        count = workers.count or 0
        self.unseen = max(0, count - len(ledger.members))
        self._surplus = _surplus(ledger, count)
        present = sum(
            member.in_round or not (member.left or name in self._surplus)
            for name, member in ledger.members.items()
        )
        self.count = max(1, min(count, present + self.unseen))
        self.quorum = max(1, workers.fewest - (count - self.count))

    def state(self, member: Member) -> Literal["active", "waiting", "silent", "left"]:
        if member.left:
            return "left"
        if member.in_round:
            return "waiting"
        # After a long pause all are past the timeout; only missing a round shows who is gone.
        ledger, answered = self._ledger, member.receipt and member.receipt.step
        kept_up = self._workers.mode == "sync" and answered == ledger.step
        if kept_up and not (ledger.round and self._timed_out(ledger.round[0].time)):
            return "active"
        return "silent" if self._timed_out(member.heard_at) else "active"

    def missing(self) -> list[str]:
        """The known workers that the open round lacks and still waits for."""
        if not self._ledger.round:
            return []
        is_short = len(self._ledger.round) < self.quorum
        return sorted(
            name
            for name, member in self._ledger.members.items()
            if (state := self.state(member)) == "active"
            or (state == "silent" and is_short and name not in self._surplus)
        )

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
        clocks = {name: max(member.clock, self._floor) for name, member in others.items()}
        # One that waits is not heard from. Only the fastest can be waiting, so they count as live.
        live = {
            name: clocks[name]
            for name, member in others.items()
            if member.clock == self._top or self.state(member) != "silent"
        }
        live_unseen = unseen > 0 and self._awaits_unseen()
        if 1 + len(live) + unseen * live_unseen < self.quorum:
            live, live_unseen = clocks, unseen > 0
        lowest = self._floor if live_unseen else min(live.values(), default=None)
        return lowest, sorted(name for name, clock in live.items() if clock == lowest)

    def ahead(self) -> tuple[set[str], list[str]]:
        """In ssp, the workers whose next gradient must wait, and the known ones it waits for."""
        members, bound = self._ledger.members, self._workers.max_lead
        clocks = {name: m.clock for name, m in members.items() if not m.left}
        if bound is None or not clocks:
            return set(), []
        lowest, names = self.slowest(besides=max(clocks, key=clocks.__getitem__))
        ahead = {n for n, clock in clocks.items() if lowest is not None and clock - lowest >= bound}
        return ahead, names if ahead else []

    def clock_of(self, worker: str, slowest: int | None) -> int:
        member = self._ledger.members.get(worker)
        is_in_time = self.state(member) == "active" if member else self._awaits_unseen()
        return max(member.clock if member else 0, self._floor, 0 if is_in_time else slowest or 0)

    def longest_gone(self) -> str | None:
        gone = [n for n, m in self._ledger.members.items() if self._can_forget(m)]
        return min(gone, key=lambda name: self._ledger.members[name].heard_at, default=None)

    @cached_property
    def _top(self) -> int:
        return max((member.clock for member in self._ledger.members.values()), default=0)

    @property
    def _floor(self) -> int:
        """In ssp, nobody counts as further behind than the bound, however late it has come."""
        return max(0, self._top - (self._workers.max_lead or 0))

    def _can_forget(self, member: Member) -> bool:
        return not member.in_round and self.state(member) in ("silent", "left")

    def _awaits_unseen(self) -> bool:
        first = self._ledger.first_heard_at
        return self.unseen > 0 and (first is None or not self._timed_out(first))

    def _timed_out(self, heard_at: float) -> bool:
        return self._now >= heard_at + self._workers.timeout_seconds


def _surplus(ledger: Ledger, count: int) -> set[str]:
    """The names beyond `count`, whose places others have taken: those that stepped longest ago."""
    if not 0 < count < len(ledger.members):
        return set()

    def recency(name: str) -> tuple[int, bool]:
        member = ledger.members[name]
        return member.latest.step if member.latest else -1, not member.left

    return set(sorted(ledger.members, key=recency)[:-count])
