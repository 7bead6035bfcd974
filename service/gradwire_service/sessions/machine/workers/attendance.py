"""What the roll call shows one worker about the rest of its team."""

from typing import Any, Literal

from gradwire_service.sessions.config.workers import Workers
from gradwire_service.sessions.records.ledger import Ledger
from gradwire_service.sessions.records.team import Start


class Attendance:
    """Sorts the workers by what they have shown since `worker` started, or last called the roll.

    A silent worker may be slow or dead. So a team counts as restarted only once as many new
    processes have started as it had members.
    """

    def __init__(self, ledger: Ledger, workers: Workers, worker: str, now: float) -> None:
        self._ledger, self._roll = ledger, ledger.roll
        self._own = self._roll.starts.get(worker, Start())
        self.training: list[str] = []
        self.restarted = [worker]
        self.silent: list[str] = []
        """Those that have been asked, and may still answer."""
        self.gone: list[str] = []
        """Those that served, and have left or cannot be asked."""
        served = 0
        for name in sorted(ledger.members.keys() | self._roll.starts.keys()):
            member, start = ledger.members.get(name), self._roll.starts.get(name, Start())
            has_served = bool(member and member.gradients)
            if start.role == "former":
                continue
            if start.token:
                served += has_served
                if name != worker:
                    self._list_for(start, has_served).append(name)
            elif member and has_served and not member.left:
                served += 1
                # A worker that waits in a round counts as heard until its request times out.
                is_recent = now < member.heard_at + workers.timeout_seconds * (1 + member.in_round)
                (self.training if is_recent else self.gone).append(name)
        self._size = workers.count or served

    @property
    def team(self) -> Literal["training", "restarted", "unknown"]:
        if self.training:
            return "training"
        is_whole = self._own.role == "founder" or len(self.restarted) >= self._size
        return "restarted" if is_whole else "unknown"

    @property
    def followers(self) -> list[str]:
        """Those that have restarted, but joined the old run while some of it was still alive."""
        starts = self._roll.starts
        return [name for name in self.restarted[1:] if starts[name].role == "follower"]

    @property
    def is_round_stale(self) -> bool:
        """Whether the open round has a gradient whose worker is neither known alive nor back."""
        senders = {each.worker: self._roll.starts.get(each.worker) for each in self._ledger.round}
        return any(
            start.role == "former"
            or (name in self.silent and start.heard_at < self._own.started_at)
            for name, start in senders.items()
            if start
        )

    @property
    def first(self) -> Literal["alive", "silent", "gone"]:
        """How the very first process is. A session without updates holds its weights."""
        for start in self._roll.starts.values():
            if start.token == self._roll.first_token and not start.has_left:
                return "alive" if start is self._own or self._has_answered(start) else "silent"
        return "gone"

    def shown_to(self, token: str) -> dict[str, Any]:
        is_current = self._own.token == token
        return {
            "is_current": is_current,
            "is_called": is_current and self._roll.is_calling(self.restarted[0]),
            "role": self._own.role,
            "team": self.team,
            "silent": self.silent,
            "gone": self.gone,
            "followers": self.followers,
            "first": self.first,
            "is_round_stale": self.is_round_stale,
            "restored_at_step": self._roll.restored_at_step,
        }

    def _has_answered(self, start: Start) -> bool:
        return 0 < self._own.called_at <= start.heard_at

    def _list_for(self, start: Start, has_served: bool) -> list[str]:
        is_old = start.stage == "served"
        if is_old and self._own.role == "founder":  # The new team has begun without this worker.
            return self.training
        if start.has_left:
            if is_old and start.heard_at >= self._own.started_at:
                return self.training
            return self.gone if has_served else []
        if self._has_answered(start):
            return self.training if is_old or start.role == "peer" else self.restarted
        # A new process under a name of the old team has ended the old one, and need not answer.
        is_untouched = start.stage == "started" and start.role in ("undecided", "founder")
        return self.restarted if has_served and is_untouched else self.silent
