"""All that a session knows apart from its tensors, and how each event changes it.

Showing or watching a session needs only this. It is a stored format, as the events are.
"""

from bisect import bisect_right
from collections.abc import Sequence
from copy import copy
from typing import Any, Literal, assert_never

import msgspec
from msgspec.structs import replace

from gradwire_service.optim import Progress
from gradwire_service.sessions import events
from gradwire_service.sessions.annex import Annex, Team
from gradwire_service.sessions.events import Amount, Arrival, Event, Natural, Outcome, Stored
from gradwire_service.sessions.history import Point, Series, as_of
from gradwire_service.sessions.repeats import BEFORE_DIGEST

_KEYS_KEPT = 32
_SKIPS_KEPT = 256
_STAMPS_KEPT = 256
_UPDATES_KEPT = 1024

Gives = Literal["deltas", "zeros", "params"]
_GIVES: dict[str, Gives] = {"updated": "deltas", "dropped": "zeros", "restarted": "params"}


class Receipt(Stored):
    """What a gradient was answered, kept to answer it again."""

    step: Natural
    applied: bool
    gives: Gives = "params"
    lr: float | None = None
    grad_norm: float | None = None
    staleness: Natural | None = None
    damping: float | None = None
    restarted: bool | None = None
    reason: str | None = None


class Member(Stored):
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


class Window(Stored):
    """Totals over the gradients gathered for the next update."""

    count: Natural = 0
    weight: Amount = 0.0
    loss: float | None = None
    loss_weight: Amount = 0.0

    def plus(self, arrivals: Sequence[Arrival]) -> "Window":
        weight, loss, loss_weight = self.weight, self.loss, self.loss_weight
        for arrival in arrivals:
            weight += arrival.weight
            if arrival.loss is not None and arrival.weight:
                loss_weight += arrival.weight
                share = arrival.weight / loss_weight
                loss = (loss or 0.0) * (1 - share) + arrival.loss * share
        return Window(self.count + 1, weight, loss, loss_weight)


class Ledger(Stored, dict=True):
    birth: str = ""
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
    hunt_began: Natural | None = None
    """The count of updates that a restart returns to."""
    progress: Progress = msgspec.field(default_factory=Progress)
    reports: Natural = 0
    keys: list[str] = []
    """The latest Idempotency-Keys, for release 0.1.0. The stored form starts with the `Annex`."""

    window: Window = msgspec.field(default_factory=Window)
    round: list[Arrival] = []
    members: dict[str, Member] = {}
    first_heard_at: float | None = None

    stepped_at: float | None = None
    seconds_per_step: Amount | None = None
    history: Series = msgspec.field(default_factory=Series)
    metrics: Series = msgspec.field(default_factory=Series)

    def __post_init__(self) -> None:
        self.annex, self.keys = Annex.among(self.keys)
        for key in self.keys:
            if not self.annex.repeats.knows(key):
                self.annex.repeats.remember(key, self.step, self.stamp, self.updates, None)

    def stored(self) -> bytes:
        """For a snapshot. A checkpoint has no need of the annex."""
        stored = copy(self)
        stored.keys = [self.annex.text, *self.keys]
        return msgspec.json.encode(stored)

    @property
    def stamp(self) -> str:
        return self.stamps[-1]

    @property
    def history_step(self) -> int:
        return self.step - self.annex.history_lag

    def holds(self, step: int, stamp: str) -> bool | None:
        """Whether this step and stamp are from this history. None if that cannot be told."""
        age = self.step - step
        if not step and stamp in self.first_stamps:
            return True
        if age >= len(self.stamps):
            return self.annex.lineage.holds(step, stamp)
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

    def remember(self, key: str, lr: float) -> None:
        """Note where the session now stands, for resends of the request with this key."""
        self.annex.repeats.remember(key, self.step, self.stamp, self.updates, lr)
        self.keys = [*self.keys[1 - _KEYS_KEPT :], key.partition(BEFORE_DIGEST)[0]]

    def has_report(self, report: int) -> bool:
        skipped = self.annex.skipped_reports
        return report < self.reports and not any(start <= report < stop for start, stop in skipped)

    def staleness(self, step: int, accumulate: int) -> int:
        """How many updates were made after `step`. An estimate past a thousand or so."""
        steps = self.update_steps
        forgotten = (steps[0] - step - 1) // accumulate if len(steps) >= _UPDATES_KEPT else 0
        return len(steps) - bisect_right(steps, step) + max(0, forgotten)

    def round_in_order(self) -> list[Arrival]:
        """By name, so that sums do not depend on who came first."""
        return sorted(self.round, key=lambda arrival: arrival.worker)

    def forget_round(self) -> None:
        """For a copy of the session: the waiting workers can send their gradients to it again."""
        self.round = []
        for member in self.members.values():
            member.latest = None if member.in_round else member.latest

    def forget_workers(self) -> None:
        """For a copy. Their resends could not be told from new gradients, so they count as late."""
        self.members, self.first_heard_at, self.replaced_at = {}, None, self.step
        self.annex.team = Team(self.step)

    def take_over_from(self, live: "Ledger") -> None:
        """For a checkpoint's ledger: become that of the session that it is restored over."""
        self.birth, self.origin, self.created_at = live.birth, live.origin, live.created_at
        self.step, self.stamps, self.updated_at = live.step, list(live.stamps), live.updated_at
        lag, (self.annex, _) = self.annex.history_lag, Annex.among([live.annex.text])
        self.annex.history_lag, self.annex.skipped_reports, self.keys = lag, [], live.keys
        self.lost_at, self.first_stamps = live.lost_at, live.first_stamps
        # The workers are those of today, whoever was there when the checkpoint was taken.
        self.members = {name: copy(member) for name, member in live.members.items()}
        self.round, self.first_heard_at = list(live.round), live.first_heard_at

    def resume(self, updates: int, past: "Ledger", accumulate: int, step: int) -> None:
        """For a checkpoint's ledger: go on at `step` from this update of the history in `past`."""
        series = past.history, past.metrics
        self.history, self.metrics, end = as_of(updates, *series, past.updates, accumulate)
        self.annex.history_lag = step - end - self.window.count
        self.updates = updates
        self.hunt_began = self.hunt_began and min(self.hunt_began, updates)

    def apply(self, event: Event, commit: str, probing: bool) -> None:
        """`probing` says whether, before this event, the schedule might still restart the run."""
        if event.time < self.updated_at:
            self._set_clock_back(event.time)
        team, roll = self.annex.team, self.annex.roll
        match event:
            case events.Stepped(arrival, outcome):
                self._hear(arrival).clock = arrival.clock + 1
                self._fold([arrival], outcome, event, probing)
            case events.Contributed(arrival):
                self._hear(arrival)
                self.round.append(arrival)
            case events.Closed(outcome):
                self._fold(self.round_in_order(), outcome, event, probing)
                self.round = []
            case events.Declined(arrival, reason):
                receipt = Receipt(self.step, False, staleness=arrival.staleness, reason=reason)
                self._hear(arrival).receipt = receipt
            case events.Left(worker, forget=True):
                # Its resend could no longer be told from a new gradient, so it must count as late.
                if latest := self.members.pop(worker).latest:
                    self.replaced_at = max(self.replaced_at, min(latest.step + 1, self.step))
                team.former.discard(worker)
                team.newcomers.pop(worker, None)
                roll.starts.pop(worker, None)
            case events.Left(worker):
                self.members.setdefault(worker, Member(event.time)).left = True
                team.left_at = self.step
                roll.note_left(worker)
                if worker in team.former:  # Struck off the new team, in which it has not served.
                    team.former.remove(worker)
                    team.newcomers[worker] = self.step
            case events.Joined(worker):
                self._welcome(worker, event.time)
                team.newcomers[worker] = self.step
            case events.Measured(value, progress, report):
                self.progress = progress
                if report is not None:
                    self._count_report(report)
                point = Point(self.history_step, event.time, metric=value, updates=self.updates)
                self.metrics.add(point)
            case events.Changed(settings, progress):
                self.progress = progress
                if action := events.RollAction.within(event):
                    roll.apply(action, self.members, settings["workers"]["count"])
            case events.Replaced():
                if self.has_params and not event.step:
                    self.first_stamps = [*self.first_stamps[1 - _STAMPS_KEPT :], self.stamp]
                    self.stamps = [commit]
                self.has_params, self.hunt_began = True, None
                self._start_over(event.step, "The parameters were replaced.")
            case events.Restored():
                if roll.starts:
                    roll.restored_at_step = event.step
                self._start_over(event.step, "The session was restored from a checkpoint.")
            case events.Rewound():
                self.lost_at = event.step
                self._start_over(event.step, "The store lost data.")
            case _:
                assert_never(event)
        if event.step != self.step:
            self._move_to(event.step, commit)
        self.updated_at = event.time

    def pace_at(self, now: float) -> float | None:
        """What `seconds_per_step` becomes with a step at this time."""
        if self.stepped_at is None:
            return self.seconds_per_step
        seconds = max(0.0, now - self.stepped_at)
        return 0.9 * (self.seconds_per_step or seconds) + 0.1 * seconds

    def _count_report(self, report: int) -> None:
        ranges = [*self.annex.skipped_reports, (self.reports, report)]
        around = [r for a, b in ranges for r in ((a, min(b, report)), (max(a, report + 1), b))]
        self.annex.skipped_reports = [(a, b) for a, b in around if a < b][-_SKIPS_KEPT:]
        self.reports = max(self.reports, report + 1)

    def _move_to(self, step: int, commit: str) -> None:
        kept = _STAMPS_KEPT - 1 if step == self.step + 1 else 0  # They must be of steps in a row.
        while len(self.stamps) > kept:
            self.annex.lineage.add(self.step + 1 - len(self.stamps), self.stamps.pop(0))
        self.step = step
        self.stamps.append(commit)

    def _set_clock_back(self, now: float) -> None:
        """A wait that began in what is now the future would last until the clock got there."""
        for member in self.members.values():
            member.heard_at = min(member.heard_at, now)
        self.round = [replace(arrival, time=min(arrival.time, now)) for arrival in self.round]
        self.first_heard_at = self.first_heard_at and min(self.first_heard_at, now)
        team = self.annex.team
        team.regrouping_since = team.regrouping_since and min(team.regrouping_since, now)

    def _welcome(self, worker: str, now: float) -> Member:
        member = self.members.setdefault(worker, Member(now))
        member.heard_at, member.left = now, False
        self.annex.team.former.discard(worker)
        if self.first_heard_at is None:
            self.first_heard_at = now
        return member

    def _hear(self, arrival: Arrival) -> Member:
        member = self._welcome(arrival.worker, arrival.time)
        member.latest, member.receipt = arrival, None
        self.annex.roll.note_sent(arrival.worker)
        return member

    def _fold(
        self, arrivals: Sequence[Arrival], outcome: Outcome | None, event: Event, probing: bool
    ) -> None:
        for arrival in arrivals:
            member = self.members[arrival.worker]
            member.gradients += 1
            member.receipt = _receipt(event.step, arrival, outcome)
            self.annex.team.newcomers.pop(arrival.worker, None)
        if self.annex.roll.starts and (outcome is None or outcome.result != "dropped"):
            self.annex.roll.note_used(arrivals)
        self.annex.team.regrouping_since = None
        self.seconds_per_step, self.stepped_at = self.pace_at(event.time), event.time
        if outcome is None:
            self.window = self.window.plus(arrivals)
            return
        self.window, self.progress = Window(), outcome.progress
        if not probing:
            self.hunt_began = None
        elif self.hunt_began is None:
            self.hunt_began = self.updates
        if outcome.result == "restarted":
            self.updates, self.replaced_at = self.hunt_began or 0, event.step
        elif outcome.terms:
            self._count_update(outcome, outcome.terms.rates[-1], event, arrivals[-1].staleness)

    def _count_update(self, done: Outcome, lr: float, event: Event, staleness: int | None) -> None:
        self.updates += 1
        step, norms = event.step - self.annex.history_lag, (done.grad_norm, done.update_norm)
        point = Point(step, event.time, done.loss, None, lr, *norms, staleness, self.updates)
        self.history.add(point)
        if staleness is not None:
            self.update_steps.append(event.step)
            del self.update_steps[:-_UPDATES_KEPT]

    def _start_over(self, step: int, reason: str) -> None:
        for arrival in self.round:
            self.members[arrival.worker].receipt = Receipt(step, False, reason=reason)
        self.round, self.replaced_at = [], step


def _receipt(step: int, arrival: Arrival, outcome: Outcome | None) -> Receipt:
    if outcome is None:
        return Receipt(step, True, "zeros", staleness=arrival.staleness)
    return Receipt(
        step,
        applied=outcome.result == "updated",
        gives=_GIVES[outcome.result],
        lr=outcome.terms.rates[-1] if outcome.terms else None,
        grad_norm=outcome.grad_norm,
        staleness=arrival.staleness,
        damping=outcome.damping,
        restarted=outcome.result == "restarted" or None,
        reason=outcome.reason,
    )
