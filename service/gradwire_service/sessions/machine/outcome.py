"""What comes of some gradients, decided without changing anything.

An update that would make the state overflow is found here, so it never enters the journal. The
arrays are behind a draft, so this is the same whether they are here or in slices.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array
from gradwire_service.optim.search import Trial
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine import window
from gradwire_service.sessions.machine.draft import Draft
from gradwire_service.sessions.machine.preview import OptionsByRule, hyperparameters_for
from gradwire_service.sessions.machine.rounding import can_be_rounded
from gradwire_service.sessions.machine.shards.asking import SlicedDraft
from gradwire_service.sessions.machine.shards.questions import Purpose, Verdict
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.steps import Arrival, Hyperparameters, Outcome

_SUSPICIOUS_SIZE = {4: 1e15, 8: 1e140}  # By the bytes in a value: past this, a square may overflow.


class UpdatePlan(NamedTuple):
    """The parts of the event that takes some gradients into the window."""

    outcome: Outcome | None
    """None while the window is not full."""
    prepared: object = None
    arrays: Mapping[str, Array] = {}


def outcome_of(
    state: State,
    arrivals: Sequence[Arrival],
    gradients: Sequence[Vector],
    known_norm: float | None = None,
) -> UpdatePlan:
    """`known_norm` is that of a lone gradient."""
    setup, ledger, search = state.setup, state.ledger, state.search
    settings, totals = setup.settings, ledger.window.plus(arrivals)
    arrays: Mapping[str, Array]
    try:
        if totals.diverged:
            raise Invalid("A gradient or its loss is not finite.")
        if totals.count < settings.accumulate:
            _finite_norm(draft := _draft(state, "gather", arrivals, gradients, known_norm))
            return UpdatePlan(None, draft.prepared, draft.arrays)
        if not totals.weight:
            return UpdatePlan(
                Outcome("dropped", ledger.progress, reason="The weights add up to 0.")
            )
        draft = _draft(state, "combine", arrivals, gradients, known_norm)
        norm, loss = _finite_norm(draft), totals.loss
        progress = settings.schedule.after_update(ledger.progress, loss, settings.optimizer.lr)
        if search:
            progress, restart = search.judge(progress, Trial(loss, draft.values))
            if restart:
                reason = search.restart_reason
                return UpdatePlan(Outcome("restarted", progress, loss=loss, reason=reason))
        hyperparameters, verdict = _attempt(state, draft, window.options_for(state, arrivals), norm)
    except Invalid as error:
        if search:
            progress = search.judge(ledger.progress, Trial(totals.loss, None)).progress
            reason = f"{error.detail} {search.restart_reason}"
            return UpdatePlan(Outcome("restarted", progress, reason=reason))
        if not (setup.policy.holds_rounds or ledger.window.count):
            raise  # The fault is this gradient's alone.
        reason = f"{error.detail} The gradients gathered for this update were dropped."
        outcome, prepared, arrays = Outcome("dropped", ledger.progress, reason=reason), None, {}
    else:
        update_norm = math.sqrt(verdict.squares) if math.isfinite(verdict.squares) else None
        measures = loss, norm, update_norm, verdict.damping
        outcome = Outcome("updated", progress, hyperparameters, *measures)
        prepared, arrays = draft.prepared, draft.arrays
    if setup.privacy:  # Even that an update overflowed says something of its gradients.
        outcome = setup.privacy.charged(ledger, arrivals, outcome)
    return UpdatePlan(outcome, prepared, arrays)


def try_alone(state: State, arrival: Arrival, gradient: Vector, norm: float) -> None:
    """Try this gradient alone, so that a bad one is refused before it spoils a combined update."""
    setup, options = state.setup, arrival.options
    has_odd_rows = gradient.packed.selection.rows and not setup.elementwise
    if options or has_odd_rows:
        hyperparameters = hyperparameters_for(state, options, 0.0)
        if has_odd_rows or setup.rules_with(options) is not setup.rules:
            _draft(state, "check", [arrival], [gradient]).check_plan(hyperparameters)
    factor, norm = window.lone_factor(setup, arrival.weight), min(norm, setup.clip_each or norm)
    numbers = [abs(v) for own in options for v in own.values() if isinstance(v, float | int)]
    size = max(1.0, norm * factor) * max([1.0, *numbers])
    if size > _SUSPICIOUS_SIZE[setup.layout.dtype.itemsize] and not state.search:
        _attempt(state, _draft(state, "alone", [arrival], [gradient]), options, norm * factor)


def _draft(
    state: State,
    purpose: Purpose,
    arrivals: Sequence[Arrival],
    gradients: Sequence[Vector],
    known_norm: float | None = None,
) -> Draft | SlicedDraft:
    if state.setup.is_sharded:
        return SlicedDraft(state.setup, state.tensors, purpose, arrivals)
    return Draft(state, purpose, arrivals, gradients, known_norm)


def _finite_norm(draft: Draft | SlicedDraft) -> float:
    if (norm := draft.norm()) == math.inf:
        raise Invalid(f"The weighted gradient of {quoted(draft.culprit())} overflows.")
    return norm


def _attempt(
    state: State, draft: Draft | SlicedDraft, options: OptionsByRule, norm: float
) -> tuple[Hyperparameters, Verdict]:
    """Raises `Invalid` if the update would not be finite."""
    setup = state.setup
    if setup.clip_norm is not None and setup.clip_value is not None:
        norm = draft.clamped_norm()
    hyperparameters = hyperparameters_for(state, options, norm, draft.is_lossy)
    verdict = draft.attempt(hyperparameters)
    if not verdict.is_finite or (hyperparameters.lossy and not can_be_rounded(verdict.squares)):
        narrowest = "the wire" if hyperparameters.lossy else setup.dtype_name
        raise Invalid(
            f"This update would make the state or parameters of "
            f"{quoted(verdict.culprit or verdict.largest[1])} overflow {narrowest}. Scale the "
            "gradient down, clip it, or lower lr."
        )
    return hyperparameters, verdict
