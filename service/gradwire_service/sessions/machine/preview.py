"""One update's deltas, worked out without changing anything."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from xxhash import xxh3_64_hexdigest

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array
from gradwire.protocol.spans import Spans
from gradwire_service.optim import sum_of_squares
from gradwire_service.optim.matrix_rule import ROOM
from gradwire_service.optim.schedule import finite
from gradwire_service.sessions.arrays.norms import clip_factor
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine.rounding import Rounding, can_be_rounded
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.tensors import Tensors
from gradwire_service.sessions.records.steps import Arrival, Hyperparameters

OptionsByRule = list[dict[str, Any]]

_SLAB = 1 << 18  # So many values are still in cache when their deltas are rounded and summed.


def hyperparameters_for(
    state: State, options: OptionsByRule, norm: float, lossy: bool = False
) -> Hyperparameters:
    """`norm` is the gradient's, after any clip by value."""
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
    return Hyperparameters(rates, clipping, options, lossy)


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
        self._is_stretchwise = self._plan.elementwise and (not coding or coding.is_divisible)
        self._done = Spans()
        self.squares = 0.0
        """Of the deltas so far."""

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
        slab = _SLAB if self._is_stretchwise else max(stop, 1)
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
                self.squares += sum_of_squares(deltas, first, last)
        self._done.add(start, stop)
        if self._rounding:
            self.is_finite &= can_be_rounded(self.squares)

    def finish(self) -> None:
        self.work_out(0, len(self.deltas.packed.values))

    def make_change(self, tensors: Tensors) -> None:
        gradient, deltas = self.gradient.packed.values, self.deltas.packed.values
        self._optimizer.apply(self._plan, gradient, self.recorded, deltas)
        if self._bounding:
            self._optimizer.confine(self._bounding.box)
        if self._rounding:
            self._rounding.keep_error(tensors)
