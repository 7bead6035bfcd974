"""When each worker last started, and the roll call by which a new one learns who is alive.

A worker that announces its start gives a token, and answers calls from then on. One answer is
enough for a call: it shows that the run goes on.
"""

from collections.abc import Container
from typing import Literal

import msgspec

from gradwire_service.sessions.events import Said

_FEWEST_STRANGERS = 64


class Start(msgspec.Struct, omit_defaults=True):
    updates: int = 0
    """The roll's count at the time. The lower, the more senior."""
    token: str = ""
    """Names the worker's process. Empty if it did not announce itself."""
    stage: Literal["started", "sent", "served"] = "started"
    """Whether it has sent a gradient since, and whether one of those was used."""
    is_absent: bool = False
    """It missed a call, and has not been heard from since."""


class Roll(msgspec.Struct, omit_defaults=True):
    starts: dict[str, Start] = {}
    updates: int = 0
    """Unlike the ledger's count, this never goes back."""
    calls: int = 0
    called_by: str = ""
    answered: int = 0
    answered_by: str = ""

    def start_of(self, worker: str) -> Start:
        """A member without one has been there since release 0.1.0 served the session."""
        return self.starts.get(worker) or Start(stage="served")

    def is_serving(self, worker: str) -> bool:
        start = self.starts.get(worker)
        return start is not None and start.stage == "served" and not start.is_absent

    @property
    def last_answered(self) -> int:
        """An answer no longer counts once its worker has restarted or left."""
        return self.answered if self.is_serving(self.answered_by) else 0

    def is_calling(self, worker: str) -> bool:
        can_answer = worker != self.called_by and self.is_serving(worker)
        return self.start_of(worker).is_absent or (can_answer and self.last_answered < self.calls)

    def apply(self, said: Said, members: Container[str], count: int | None) -> None:
        match said.say:
            case "start":
                self.starts.pop(said.worker, None)
                self.starts[said.worker] = Start(self.updates, said.token)
                # Those that start and never step would pile up.
                strangers = [name for name in self.starts if name not in members]
                for name in strangers[: -max(count or 0, _FEWEST_STRANGERS)]:
                    del self.starts[name]
            case "call":
                self.calls, self.called_by = self.calls + 1, said.worker
            case "here":
                self._answer(said.worker)
            case "give_up":
                for name, start in self.starts.items():
                    if start.token and start.stage == "served" and name != said.worker:
                        start.is_absent = True

    def enter(self, worker: str) -> None:
        """Joining is a start too, for a worker that announces none."""
        if worker and not self.start_of(worker).token:
            self.starts[worker] = Start(self.updates)

    def note_sent(self, worker: str) -> None:
        if start := self.starts.get(worker):
            start.stage = "sent" if start.stage == "started" else start.stage
            self._answer(worker)

    def note_used(self, worker: str) -> None:
        """A gradient from before the worker's start says nothing of its present process."""
        if (start := self.starts.get(worker)) and start.stage == "sent":
            start.stage = "served"

    def _answer(self, worker: str) -> None:
        self.start_of(worker).is_absent = False
        if self.calls and self.is_calling(worker):
            self.answered, self.answered_by = self.calls, worker
