"""The kinds of event. Only `decide` makes them, and only `apply` acts on them."""

from typing import Any

from gradwire_service.optim import Progress
from gradwire_service.sessions.records.base import Event, Image, Section
from gradwire_service.sessions.records.spending import Spending
from gradwire_service.sessions.records.steps import Arrival, Outcome
from gradwire_service.sessions.records.team import RollAction
from gradwire_service.sessions.records.tokens import Token


class Stepped(Event):
    """A gradient went into the window, and if that filled it, had an outcome."""

    arrival: Arrival
    outcome: Outcome | None = None


class Contributed(Event):
    """A gradient joined the open round."""

    arrival: Arrival


class Closed(Event):
    """The round's gradients went into the window."""

    outcome: Outcome | None = None


class Declined(Event):
    """A worker's gradient came too late to be used."""

    arrival: Arrival
    reason: str


class Joined(Event):
    worker: str


class Left(Event):
    worker: str
    forget: bool = False


class RollActed(Event):
    """A worker acted in the roll call. Format 1 needs the unchanged settings beside that."""

    action: RollAction
    settings: dict[str, Any]
    progress: Progress


class Granted(Event):
    """A token was given out, or given out again with one more secret."""

    id: str
    token: Token


class Revoked(Event):
    id: str


class Measured(Event):
    value: float | None
    progress: Progress
    report: int | None = None
    name: str | None = None


class Changed(Event):
    settings: dict[str, Any]
    progress: Progress


class Replaced(Event):
    """New parameters."""


class Restored(Event):
    image: Image

    def list_sections(self, sections: list[Section]) -> None:
        self.image.sections = sections


class Rewound(Event):
    """A replica found that the store had lost commits."""

    spending: Spending | None = None
    """What the replica knew to be spent. The lost updates had been released."""
