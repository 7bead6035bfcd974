"""What some gradients would do, worked out without changing anything.

An update that would make the state overflow is found here, so it never enters the journal.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from gradwire.protocol.errors import Invalid, quoted
from gradwire.protocol.layout import Array
from gradwire.protocol.spans import Spans
from gradwire_service.optim import sum_of_squares
from gradwire_service.optim.matrix_rule import ROOM
from gradwire_service.optim.schedule import finite
from gradwire_service.optim.search import Trial
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.arrays.norms import clip_factor
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine import window
from gradwire_service.sessions.machine.rounding import Rounding
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import Tensors
from gradwire_service.sessions.records.steps import Arrival, Hyperparameters, Outcome

OptionsByRule = list[dict[str, Any]]

_SLAB = 1 << 18  # So many values are still in cache when their deltas are rounded and summed.
_LARGEST_ROUNDED = 1e30  # Below this, rounding a delta cannot tip a parameter over to infinity.
_SUSPICIOUS_SIZE = {4: 1e15, 8: 1e140}  # By the bytes in a value: past this, a square may overflow.


class UpdatePlan(NamedTuple):
    """The parts of the event that takes some gradients into the window."""

    outcome: Outcome | None
    """None while the window is not full."""
    prepared: "Preview | list[Vector] | None" = None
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

    def norm_of(vector: Vector) -> float:
        norm = known_norm if vector is gradients[0] else None
        if (norm := setup.norm(vector.packed).finish() if norm is None else norm) == math.inf:
            culprit = quoted(vector.first_non_finite())
            raise Invalid(f"The weighted gradient of {culprit} overflows.")
        return norm

    try:
        if totals.diverged:
            raise Invalid("A gradient or its loss is not finite.")
        if totals.count < settings.accumulate:
            norm_of((held := window.gather(state, arrivals, gradients))[-1])
            return UpdatePlan(None, held)
        if not totals.weight:
            return UpdatePlan(
                Outcome("dropped", ledger.progress, reason="The weights add up to 0.")
            )
        options, begun = window.options_for(state, arrivals), None
        if forecast := state.tensors.forecast_of(arrivals, gradients, options):
            combined, begun = forecast.sum.finish(), forecast.preview
            arrays: Mapping[str, Array] = {}
        else:
            combined, arrays = window.combine(state, arrivals, gradients)
        norm, loss = norm_of(combined), totals.loss
        progress = settings.schedule.after_update(ledger.progress, loss, settings.optimizer.lr)
        if search:
            progress, restart = search.judge(progress, Trial(loss, combined.packed.values))
            if restart:
                reason = search.restart_reason
                return UpdatePlan(Outcome("restarted", progress, loss=loss, reason=reason))
        preview = _finished_preview(state, combined, options, norm, gradients, begun)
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
        measures = loss, norm, preview.norm, preview.damping
        outcome = Outcome("updated", progress, preview.hyperparameters, *measures)
        prepared, arrays = preview, {**arrays, **preview.to_record}
    if setup.privacy:  # Even that an update overflowed says something of its gradients.
        outcome = setup.privacy.charged(ledger, arrivals, outcome)
    return UpdatePlan(outcome, prepared, arrays)


def try_alone(state: State, arrival: Arrival, gradient: Vector, norm: float) -> None:
    """Try this gradient alone, so that a bad one is refused before it spoils a combined update."""
    setup, options = state.setup, arrival.options
    if options or (gradient.packed.selection.rows and not setup.elementwise):
        # This refuses options or rows that a rule cannot take.
        Preview(state, gradient, hyperparameters_for(state, options, 0.0))
    factor, norm = window.lone_factor(setup, arrival.weight), min(norm, setup.clip_each or norm)
    numbers = [abs(v) for own in options for v in own.values() if isinstance(v, float | int)]
    size = max(1.0, norm * factor) * max([1.0, *numbers])
    if size > _SUSPICIOUS_SIZE[setup.layout.dtype.itemsize] and not state.search:
        weighted = arithmetic.weighted_sum(
            [arithmetic.Term(window.clipped(setup, gradient), factor)]
        )
        _finished_preview(state, weighted, options, norm * factor)


def hyperparameters_for(
    state: State, options: OptionsByRule, norm: float, sources: Sequence[Vector] = ()
) -> Hyperparameters:
    """`norm` is the gradient's, after any clip by value. `sources` are those that it combines."""
    setup, ledger = state.setup, state.ledger
    schedule, lr = setup.settings.schedule, setup.settings.optimizer.lr
    rates = [schedule.rate(lr, ledger.updates, ledger.progress)]
    if len(setup.rules) > 1:
        factor = schedule.factor(lr, ledger.updates, ledger.progress)
        rates = [rates[0] if rule.lr == lr else finite(rule.lr * factor) for rule in setup.rules]
    if len(options) not in (0, len(rates)):
        raise Invalid("The groups changed after a gradient came with options for each.")
    if options:
        rates = [own.get("lr", rate) for own, rate in zip(options, rates, strict=True)]
    clipping = clip_factor(norm, setup.clip_norm, setup.layout.dtype.itemsize)
    lossy = bool(sources) and setup.policy.gives_deltas and setup.wiring.rounds(sources)
    return Hyperparameters(rates, clipping, options, lossy)


def _finished_preview(
    state: State,
    gradient: Vector,
    options: OptionsByRule,
    norm: float,
    sources: Sequence[Vector] = (),
    begun: "Preview | None" = None,
) -> "Preview":
    """Raises `Invalid` if the update would not be finite."""
    setup = state.setup
    for name in setup.extras.keys() - gradient.extras.keys():
        user = next(rule.name for rule in setup.used_rules if setup.extras[name] in rule.extras)
        raise Invalid(f"The optimizer changed to {user} after a gradient came with no {name}.")
    if setup.clip_norm is not None and setup.clip_value is not None:
        norm = setup.norm(gradient.packed, setup.clip_value).finish()
    sources = () if gradient.packed.selection.rows else sources  # A lossy body cannot hold rows.
    hyperparameters = hyperparameters_for(state, options, norm, sources)
    goes_on = begun and begun.gradient is gradient and begun.hyperparameters == hyperparameters
    preview = begun if begun and goes_on else Preview(state, gradient, hyperparameters, sources)
    preview.solve()
    preview.finish()
    if not preview.is_finite:
        place = int(np.argmax(abs(gradient.packed.values)))
        culprit = preview.deltas.first_non_finite() or gradient.packed.selection.name_at(place)
        narrowest = "the wire" if hyperparameters.lossy else setup.dtype_name
        raise Invalid(
            f"This update would make the state or parameters of {quoted(culprit)} overflow "
            f"{narrowest}. Scale the gradient down, clip it, or lower lr."
        )
    return preview


class Preview:
    """One update's deltas. The session's tensors stay as they are until `make_change`.

    With elementwise rules, it can be worked out a stretch at a time, as the gradient arrives.
    """

    def __init__(
        self,
        state: State,
        gradient: Vector,
        hyperparameters: Hyperparameters,
        sources: Sequence[Vector] = (),
    ) -> None:
        """`sources` are the gradients that `gradient` combines, whose form lossy deltas follow."""
        setup, selection = state.setup, gradient.packed.selection
        self.gradient, self.hyperparameters = gradient, hyperparameters
        coding = setup.wiring.delta_coding(selection, sources) if hyperparameters.lossy else None
        self.deltas = Vector.blank(selection, coding)
        self._rounding = self.deltas.coded and Rounding(state.tensors, self.deltas.coded)
        self.recorded: Mapping[str, Array] = {}
        self.damping: float | None = None
        self.is_finite = True
        self.basis: str | None = None
        """What callers know it by, if they may hold previews of it."""
        self._optimizer = state.tensors.optimizer
        self._bounding = bounding = setup.bounding
        self._fence = bounding and bounding.fence(self._optimizer.params, selection)
        self._plan = self._optimizer.plan(
            selection,
            rules=setup.rules_with(hyperparameters.options),
            rates=hyperparameters.rates,
            clip_value=setup.clip_value,
            clip_factor=hyperparameters.clip_factor,
        )
        self._is_stretchwise = self._plan.elementwise and (not coding or coding.codec.is_divisible)
        self._done = Spans()
        self._squares = 0.0

    @property
    def norm(self) -> float | None:
        return math.sqrt(self._squares) if math.isfinite(self._squares) else None

    @property
    def is_finished(self) -> bool:
        return not self._done.missing(0, len(self.deltas.packed.values))

    @property
    def to_record(self) -> Mapping[str, Array]:
        """What replay must be given as `recorded`."""
        return {**self.recorded, **self._rounding.to_record} if self._rounding else self.recorded

    def basis_for(self, state: State, arrivals: Sequence[Arrival]) -> str:
        """Names all that the deltas depend on. Each gradient is named by its upload."""
        named = [(a.worker, a.upload or a.fingerprint, a.weight, a.scale) for a in arrivals]
        text = msgspec.json.encode((state.commit, self.hyperparameters, named), order="sorted")
        return xxh3_64_hexdigest(text)

    def solve(self) -> None:
        """Do the part that another CPU might round differently. Replay sets `recorded` instead."""
        values, extras = self.gradient.packed.values, self.gradient.extras
        if extras and self._bounding:
            extras = {**extras, ROOM: self._bounding.room(self._optimizer.params)}
        self.recorded, self.damping = self._optimizer.solve(self._plan, values, extras)

    def work_out(self, start: int, stop: int) -> None:
        """Work out what is left of this stretch."""
        gradient, deltas = self.gradient.packed.values, self.deltas.packed.values
        slab = _SLAB if self._is_stretchwise else stop
        for begin, end in self._done.missing(start, stop):
            for first in range(begin, end, slab):
                last = min(first + slab, end)
                self.is_finite &= self._optimizer.preview(
                    self._plan, gradient, deltas, first, last, self.recorded
                )
                if self._fence:
                    self._fence.confine(deltas, first, last)
                if self._rounding:
                    self._rounding.round(deltas, first, last, self.recorded)
                self._squares += sum_of_squares(deltas, first, last)
        self._done.add(start, stop)
        if self._rounding:
            self.is_finite &= self._squares < _LARGEST_ROUNDED**2

    def finish(self) -> None:
        self.work_out(0, len(self.deltas.packed.values))

    def make_change(self, tensors: Tensors) -> None:
        gradient, deltas = self.gradient.packed.values, self.deltas.packed.values
        self._optimizer.apply(self._plan, gradient, self.recorded, deltas)
        if self._bounding:
            self._optimizer.confine(self._bounding.box)
        if self._rounding:
            self._rounding.keep_error(tensors)
