"""Who a session's workers are, and who must be waited for. No I/O, and the time is given."""

from functools import cached_property
from typing import Literal

from gradwire_service.sessions.ledger import Ledger, Member
from gradwire_service.sessions.settings import Workers


class Roster:
    def __init__(self, ledger: Ledger, workers: Workers, now: float) -> None:
        self._ledger, self._workers, self._now = ledger, workers, now
        count, self._team = workers.count or 0, ledger.annex.team
        members, former = ledger.members, self._team.former
        self._members = {n: m for n, m in members.items() if n not in former} if former else members
        self.unseen = max(0, count - len(self._members))
        self._surplus = self._beyond(count)
        present = sum(
            member.in_round or not (member.left or name in self._surplus)
            for name, member in self._members.items()
        )
        self.count = max(1, min(count, present + self.unseen))
        self.quorum = max(1, workers.fewest - (count - self.count))

    def is_gone(self, *states: str) -> bool:
        """Whether all of a team are in these states, and at least one of them has left."""
        was_whole = self._ledger.step > self._team.formed_at or not self.unseen
        return bool(self._workers.count and was_whole and self._has_vacancy()) and all(
            self.state(member) in states for member in self._holders().values()
        )

    def has_served(self, worker: str) -> bool:
        """Whether a gradient of this worker was used since it joined."""
        return bool(self._ledger.members[worker].gradients) and worker not in self._team.newcomers

    def veterans(self) -> set[str]:
        return {name for name, m in self._holders().items() if not m.left and self.has_served(name)}

    def is_changed_by_joining(self, worker: str) -> bool:
        member = self._ledger.members.get(worker)
        if member and self.state(member) in ("left", "silent"):
            return True
        if not (self._workers.count and self._has_vacancy()):
            return False
        if member is None:
            return True
        # It did not leave with the others, but has not been going on without them either.
        has_paused = self._ledger.step == self._team.left_at or self._timed_out(member.heard_at)
        return has_paused and self.has_served(worker)

    def is_round_abandoned(self) -> bool:
        """Whether all who are in the open round have given it up, and left."""
        arrivals, members = self._ledger.round, self._ledger.members
        if not (arrivals and all(members[arrival.worker].left for arrival in arrivals)):
            return False
        return not self._members or self._timed_out(arrivals[0].time)

    def is_changed_by_leaving(self, worker: str) -> bool:
        if member := self._members.get(worker):
            return not member.left
        # Until a new team has begun, a former member can only be repeating its own leaving.
        return self.unseen > 0 and bool(self._members or worker not in self._team.former)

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
        arrivals, since = self._ledger.round, self._team.regrouping_since
        if len(arrivals) < self.quorum:
            return None
        # Workers that start again, or that leave after each round, come back one by one.
        is_short = self.count < (self._workers.count or 0)
        if is_short and since is not None and not self._timed_out(since):
            return since + self._workers.timeout_seconds
        is_first_round = not self._ledger.updates or self._ledger.step == self._team.formed_at
        awaits_unseen = self._awaits_unseen() or (self.unseen and is_first_round)
        if len(arrivals) >= self.count or not (awaits_unseen or self.missing()):
            return self._now
        graced = arrivals[self.quorum - 1].time + self._workers.grace
        return min(graced, arrivals[0].time + self._workers.timeout_seconds)

    def slowest(self, besides: str) -> tuple[int | None, list[str]]:
        """The lowest clock among the other workers that count, and the known ones that have it."""
        # A process that announced its start is not waited for once another name has its place.
        replaced = self._surplus & self._ledger.annex.roll.starts.keys()
        others = {
            name: member
            for name, member in self._ledger.members.items()
            if name != besides and not member.left and name not in replaced
        }
        unseen = self.unseen - (besides not in self._members)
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
        member = self._members.get(worker)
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

    def _has_vacancy(self) -> bool:
        return any(member.left for member in self._members.values())

    def _holders(self) -> dict[str, Member]:
        """The members that hold one of the team's `count` places."""
        return {name: m for name, m in self._members.items() if name not in self._surplus}

    def _beyond(self, count: int) -> set[str]:
        """The names whose places others have taken: those that stepped or joined longest ago."""
        if not 0 < count < len(self._members):
            return set()

        def recency(name: str) -> tuple[int, bool]:
            member = self._members[name]
            joined_at = -1 if member.left else self._team.newcomers.get(name, -1)
            return max(joined_at, member.latest.step if member.latest else -1), not member.left

        return set(sorted(self._members, key=recency)[:-count])
