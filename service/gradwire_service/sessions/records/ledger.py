"""All that a session knows apart from its settings and its tensors."""

from bisect import bisect_right
from typing import Any

from msgspec import field
from msgspec.structs import replace

from gradwire_service.optim import Progress
from gradwire_service.sessions.records.base import Amount, Frozen, Natural, NotFinite, Stored
from gradwire_service.sessions.records.descent import Descent
from gradwire_service.sessions.records.history import Outline, Point
from gradwire_service.sessions.records.lineage import Lineage
from gradwire_service.sessions.records.repeats import Repeats
from gradwire_service.sessions.records.reports import Reports
from gradwire_service.sessions.records.spending import Spending
from gradwire_service.sessions.records.steps import Arrival, Window
from gradwire_service.sessions.records.team import Member, Roll, Team
from gradwire_service.sessions.records.tokens import Token

UPDATES_KEPT = 1024


class Pause(Frozen, frozen=True):
    """The latest long gap between two steps, and the step that ended it."""

    seconds: float
    ended_at: float
    step: int
    recurs: bool = False


class Ledger(Stored):
    """The counters, workers and outline at one commit. Showing a session needs only this.

    A ledger that belongs to a `State` never changes. The next one starts as its `editable_copy`.
    """

    epoch: str = field(default="", name="birth")
    """Tells this session from a deleted one of the same id."""
    origin: dict[str, Any] = {}
    """The settings at creation. A joiner may repeat them, whatever has changed since."""
    created_at: float = 0.0
    updated_at: float = 0.0
    has_params: bool = False

    step: Natural = 0
    stamps: list[str] = []
    """The commits that led to the last few steps, this one's at the end."""
    first_stamps: list[str] = []
    """Step 0's earlier stamps. New parameters there change the stamp, and leave the step at 0."""
    replaced_at: Natural = 0
    """Deltas cannot bring a caller from before this step up to date."""
    lost_at: Natural = 0
    """A caller from before this step may have seen commits that the store then lost."""

    updates: Natural = 0
    update_steps: list[Natural] = []
    search_began: Natural | None = field(default=None, name="hunt_began")
    """The count of updates that a search's restart returns to."""
    progress: Progress = field(default_factory=Progress)
    descent: Descent | None = None
    """Once a session has one, it needs format 2."""
    spending: Spending | None = None
    """So does this, which only a session with `privacy` has."""
    named_metrics: dict[str, Reports] = {}
    """And this."""
    tokens: dict[str, Token] = {}
    """By id. They need format 2 as well, since release 0.1.0 could lose a revocation."""
    reports: Natural = 0
    keys: list[str] = []
    """The latest Idempotency-Keys, which release 0.1.0 reads in place of `repeats`."""

    window: Window = field(default_factory=Window)
    round: list[Arrival] = []
    members: dict[str, Member] = {}
    first_heard_at: float | None = None

    stepped_at: float | None = None
    seconds_per_step: Amount | None = None
    history: Outline = field(default_factory=Outline)
    metrics: Outline = field(default_factory=Outline)

    # Format 1 has no fields for the rest. `formats.py` says where they are stored.
    repeats: Repeats = field(default_factory=Repeats)
    lineage: Lineage = field(default_factory=Lineage)
    team: Team = field(default_factory=Team)
    copied_settings: dict[str, Any] | None = None
    """The settings that a fork or an import began with, if they are not its `origin`."""
    skipped_reports: list[tuple[int, int]] = []
    """With `reports`, the `Reports` of the metric that has no name."""
    history_lag: int = 0
    """The session's step less the history's, which a checkpoint can set back or forward."""
    roll: Roll = field(default_factory=Roll)
    earlier_loss: Point | None = None
    """The last update that had a loss, if the latest has none."""
    not_finite_in_round: dict[str, NotFinite] = {}
    not_finite_in_window: NotFinite | None = None
    """Losses that wait for their update, and that `round` and `window` hold as None."""
    pause: Pause | None = None
    kept_reports: dict[str, Point] = {}
    """By series, those that a restore kept at its own step. The resumed run may repeat them."""

    def editable_copy(self) -> "Ledger":
        """Its `members`, `team` and `roll` may be edited in place. All else must be replaced."""
        team, roll = self.team, replace(self.roll, starts=self.roll.starts.copy())
        team = replace(team, former=team.former.copy(), newcomers=team.newcomers.copy())
        return replace(self, members=self.members.copy(), team=team, roll=roll)

    @property
    def stamp(self) -> str:
        return self.stamps[-1]

    @property
    def history_step(self) -> int:
        return self.step - self.history_lag

    def holds(self, step: int, stamp: str) -> bool | None:
        """Whether this step and stamp are from this history. None if that cannot be told."""
        age = self.step - step
        if not step and stamp in self.first_stamps:
            return True
        if age >= len(self.stamps):
            return self.lineage.holds(step, stamp)
        return age >= 0 and self.stamps[-1 - age] == stamp

    def contradicts(self, step: int, stamp: str) -> bool:
        """Whether someone who was told this step and stamp saw another history."""
        return self.holds(step, stamp) is False

    def step_of(self, stamp: str) -> int | None:
        """The step that a recent stamp came with."""
        if stamp in self.stamps:
            return self.step + 1 - len(self.stamps) + self.stamps.index(stamp)
        return 0 if stamp in self.first_stamps else None

    def replaced_since(self, step: int, stamp: str | None) -> bool:
        """Whether the parameters were replaced after a caller was told this step and stamp."""
        return step < self.replaced_at or (not step and stamp in self.first_stamps)

    def staleness(self, step: int, accumulate: int) -> int:
        """How many updates were made after `step`. An estimate past a thousand or so."""
        steps = self.update_steps
        forgotten = (steps[0] - step - 1) // accumulate if len(steps) >= UPDATES_KEPT else 0
        return len(steps) - bisect_right(steps, step) + max(0, forgotten)

    def round_in_order(self) -> list[Arrival]:
        """By name, so that sums do not depend on who came first."""
        return sorted(self.round, key=lambda arrival: arrival.worker)
