"""Who holds the places in a session's team, and which of them are still there."""

from collections.abc import Iterable
from typing import Literal

from gradwire_service.sessions.config.workers import Workers
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.team import Member

MemberState = Literal["active", "waiting", "silent", "left", "away"]


class Roster:
    """A view of the ledger's members at one time.

    `members` leaves out those of earlier teams, `unseen` counts the places that nobody has taken,
    and `surplus` names those whose places others took. `count` and `quorum` shrink as some leave.
    """

    def __init__(self, ledger: Ledger, workers: Workers, now: float) -> None:
        self.ledger, self.workers, self._now = ledger, workers, now
        count, self._team = workers.count or 0, ledger.team
        members, former = ledger.members, self._team.former
        self.members = {n: m for n, m in members.items() if n not in former} if former else members
        self.unseen = max(0, count - len(self.members))
        self.surplus = self._beyond(count)
        present = sum(
            not (member.left or name in self.surplus) or member.in_round
            for name, member in self.members.items()
        )
        self.count = max(1, min(count, present + self.unseen))
        self.quorum = max(1, workers.fewest - (count - self.count))

    def is_gone(self, *states: str) -> bool:
        """Whether all of a team are in these states, and at least one of them has left."""
        was_whole = self.ledger.step > self._team.formed_at or not self.unseen
        return bool(self.workers.count and was_whole and self._has_vacancy()) and all(
            self.state(member) in states for member in self._holders().values()
        )

    def has_served(self, worker: str) -> bool:
        """Whether a gradient of this worker was used since it joined."""
        return bool(self.ledger.members[worker].gradients) and worker not in self._team.newcomers

    def veterans(self) -> set[str]:
        return {name for name, m in self._holders().items() if not m.left and self.has_served(name)}

    def is_changed_by_joining(self, worker: str) -> bool:
        member = self.ledger.members.get(worker)
        if member and self.state(member) in ("left", "silent"):
            return True
        if not (self.workers.count and self._has_vacancy()):
            return False
        if member is None:
            return True
        # Others have left and this one has not stepped since, so it may be restarting with them.
        has_paused = self.ledger.step == self._team.left_at or self.timed_out(member.heard_at)
        return has_paused and self.has_served(worker)

    def is_round_abandoned(self) -> bool:
        """Whether all who are in the open round have given it up, and left."""
        arrivals, members = self.ledger.round, self.ledger.members
        if not (arrivals and all(members[arrival.worker].left for arrival in arrivals)):
            return False
        return not self.members or self.timed_out(arrivals[0].time)

    def is_changed_by_leaving(self, worker: str) -> bool:
        if member := self.members.get(worker):
            return not member.left
        # Until a new team has begun, a former member can only be repeating its own leaving.
        return self.unseen > 0 and bool(self.members or worker not in self._team.former)

    def state(self, member: Member) -> MemberState:
        if member.left:
            return "left"
        if member.in_round:
            return "waiting"
        # After a long pause all are past the timeout; only missing a round shows who is gone.
        ledger, answered = self.ledger, member.receipt and member.receipt.step
        kept_up = self.workers.mode == "sync" and answered == ledger.step
        if kept_up and not (ledger.round and self.timed_out(ledger.round[0].time)):
            return "active"
        return "silent" if self.timed_out(member.heard_at) else "active"

    def longest_gone(self) -> str | None:
        members = self.ledger.members.items()
        return self.heard_longest_ago(n for n, m in members if self.state(m) in ("silent", "left"))

    def heard_longest_ago(self, names: Iterable[str]) -> str | None:
        """Of those that can be forgotten, since they have no gradient in the open round."""
        members = self.ledger.members
        idle = (name for name in names if not members[name].in_round)
        return min(idle, key=lambda name: members[name].heard_at, default=None)

    def without_a_place(self) -> list[str]:
        """Those whose places others took, and those of earlier teams."""
        return [n for n in self.ledger.members if n in self.surplus or n not in self.members]

    def awaits_unseen(self) -> bool:
        first = self.ledger.first_heard_at
        return self.unseen > 0 and (first is None or not self.timed_out(first))

    def timed_out(self, heard_at: float) -> bool:
        return self._now >= heard_at + self.workers.timeout_seconds

    def _has_vacancy(self) -> bool:
        return any(member.left for member in self.members.values())

    def _holders(self) -> dict[str, Member]:
        """The members that hold one of the team's `count` places."""
        return {name: m for name, m in self.members.items() if name not in self.surplus}

    def _beyond(self, count: int) -> set[str]:
        """The names whose places others have taken: those that stepped or joined longest ago."""
        if not 0 < count < len(self.members):
            return set()

        def recency(name: str) -> tuple[int, bool]:
            member = self.members[name]
            joined_at = -1 if member.left else self._team.newcomers.get(name, -1)
            return max(joined_at, member.latest.step if member.latest else -1), not member.left

        return set(sorted(self.members, key=recency)[:-count])
