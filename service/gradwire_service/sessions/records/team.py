"""What is stored of a session's workers: its members, their team, and the roll call."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from gradwire_service.sessions.records.base import Frozen, Natural
from gradwire_service.sessions.records.steps import Arrival, Receipt

RollActionKind = Literal["start", "call", "answer", "join", "follow", "withdraw", "regroup"]
Role = Literal["undecided", "peer", "follower", "founder", "former"]
"""A peer and a follower have joined a running team, and a follower's options do not count. When a
whole team has restarted, the new processes become its founders and the old ones former."""


class Member(Frozen, frozen=True):
    """A caller and its latest gradient. In a session without workers, the one caller is ""."""

    heard_at: float
    latest: Arrival | None = None
    receipt: Receipt | None = None
    """None while `latest` waits in the open round."""
    gradients: Natural = 0
    clock: Natural = 0
    left: bool = False

    @property
    def in_round(self) -> bool:
        return self.latest is not None and self.receipt is None


class Team(msgspec.Struct):
    """The workers from one start of a run until all of them have left."""

    formed_at: int = 0
    """The session's step at that start."""
    former: set[str] = set()
    """The members of earlier teams that have not come back. They hold no place in this one."""
    newcomers: dict[str, int] = {}
    """The step at which each joined, for those that have had no gradient used since."""
    left_at: int | None = None
    """The step at which a worker last left."""
    regrouping_since: float | None = None
    """When the last of a round's workers left or restarted, if some are back and some are not."""


class RollAction(msgspec.Struct, array_like=True):
    """What a worker's process does in the roll call."""

    worker: str
    token: str
    kind: RollActionKind


class Start(msgspec.Struct, omit_defaults=True, frozen=True):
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
    """Which process holds each worker's name, and when it last showed that it is alive.

    A process announces its start with a token, and answers roll calls from then on. A caller that
    announces nothing has no `Start`, and is judged by its gradients alone.
    """

    starts: dict[str, Start] = {}
    clock: int = 0
    """Counts starts and calls, which puts them in order without any machine's time."""
    called_at: int = 0
    answered_by: str = ""
    """A worker that has served and has answered the latest call. The others then need not."""
    first_token: str = ""
    """The token of the first process ever to start."""
    restored_at_step: int = 0
    options: list[dict[str, Any]] = []
    """The latest options that counted. They stay in force for the gradients of followers."""

    def is_calling(self, worker: str) -> bool:
        start, answerer = self.starts.get(worker), self.starts.get(self.answered_by)
        if answerer and answerer.stage == "served" and not answerer.has_left:
            return False
        return bool(start and start.token and start.heard_at < self.called_at)

    def options_for(self, arrivals: Sequence[Arrival]) -> list[dict[str, Any]]:
        """The options of the first worker that sends any and is not a follower."""
        counted = [
            arrival.options
            for arrival in arrivals
            if not ((start := self.starts.get(arrival.worker)) and start.role == "follower")
        ]
        return next(filter(None, counted), []) if counted else self.options
