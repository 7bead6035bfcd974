"""Which process holds each worker's name, and when it last showed that it is alive.

A worker's process announces its start with a token, and answers roll calls from then on. A caller
that announces nothing has no `Start`, and is treated as release 0.1.0 treated it.
"""

from collections.abc import Container, Sequence
from typing import Any, Literal

import msgspec

from gradwire_service.sessions.events import Arrival, RollAction

_SPARE_STARTS = 64
"""So many are kept of names that are not members, or the team's `count` if that is more."""

Role = Literal["undecided", "peer", "follower", "founder", "former"]
"""A peer and a follower have joined a running team, and a follower's options do not count. When a
whole team has restarted, the new processes become its founders and the old ones former."""


class Start(msgspec.Struct, omit_defaults=True):
    """One process of a worker. Its times are readings of `Roll.clock`."""

    token: str = ""
    started_at: int = 0
    called_at: int = 0
    heard_at: int = 0
    stage: Literal["started", "sent", "served"] = "started"
    """Whether it has sent a gradient, and whether one of those was used."""
    role: Role = "undecided"
    has_left: bool = False


class Roll(msgspec.Struct, omit_defaults=True):
    starts: dict[str, Start] = {}
    clock: int = 0
    """Counts starts and calls, which puts them in order without any machine's time."""
    called_at: int = 0
    answered_by: str = ""
    """A worker that has served and has answered the latest call. The others then need not."""
    first_token: str = ""
    """That of the first process ever to start."""
    restored_at_step: int = 0
    options: list[dict[str, Any]] = []
    """The latest options that counted. They stay in force for the gradients of followers."""

    def is_calling(self, worker: str) -> bool:
        start, answerer = self.starts.get(worker), self.starts.get(self.answered_by)
        if answerer and answerer.stage == "served" and not answerer.has_left:
            return False
        return bool(start and start.token and start.heard_at < self.called_at)

    def options_for(self, arrivals: Sequence[Arrival]) -> list[dict[str, Any]]:
        """Those of the first worker that sends any and is no follower."""
        counted = [
            arrival.options
            for arrival in arrivals
            if not ((start := self.starts.get(arrival.worker)) and start.role == "follower")
        ]
        return next(filter(None, counted), []) if counted else self.options

    def apply(self, action: RollAction, members: Container[str], count: int | None) -> None:
        worker, start = action.worker, self.starts.get(action.worker, Start())
        match action.kind:
            case "start":
                self._start(worker, action.token, members, count)
            case "call":
                self.clock += 1
                self.called_at = start.called_at = start.heard_at = self.clock
                self.answered_by = ""
            case "answer":
                self._hear(worker, start)
            case "join":
                start.role = "peer"
            case "follow":
                start.role = "follower"
            case "withdraw":
                start.role = "undecided"

    def note_sent(self, worker: str) -> None:
        if start := self.starts.get(worker):
            start.stage = "sent" if start.stage == "started" else start.stage
            start.has_left = False
            self._hear(worker, start)

    def note_used(self, arrivals: Sequence[Arrival]) -> None:
        self.options = self.options_for(arrivals)
        for arrival in arrivals:
            # A gradient from before a worker's start says nothing of its present process.
            if (start := self.starts.get(arrival.worker)) and start.stage == "sent":
                start.stage = "served"

    def note_left(self, worker: str) -> None:
        if start := self.starts.get(worker):
            start.has_left = True
            if start.role == "follower":  # Whoever takes the name next may announce no start.
                start.role = "peer"

    def _start(self, worker: str, token: str, members: Container[str], count: int | None) -> None:
        self.clock += 1
        self.first_token = self.first_token or token
        self.starts.pop(worker, None)  # They are kept in order of age.
        self.starts[worker] = Start(token, started_at=self.clock, heard_at=self.clock)
        if self.answered_by == worker:
            self.answered_by = ""
        never_stepped = [name for name in self.starts if name not in members]
        for name in never_stepped[: -max(count or 0, _SPARE_STARTS)]:
            del self.starts[name]

    def _hear(self, worker: str, start: Start) -> None:
        start.heard_at = self.clock
        if start.role == "former":
            start.role = "undecided"
        if start.stage == "served" and self.called_at:
            self.answered_by = worker
