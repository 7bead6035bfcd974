"""A session's arrays, and how each event changes them, to the same bits on any machine."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradwire.protocol.buffers import as_bytes
from gradwire.protocol.layout import Array, Packed
from gradwire_service.optim import Optimizer
from gradwire_service.sessions import arithmetic, events
from gradwire_service.sessions.arithmetic import Term
from gradwire_service.sessions.events import Arrival, Event, Outcome, Terms
from gradwire_service.sessions.ledger import Window
from gradwire_service.sessions.setup import Setup
from gradwire_service.sessions.update import Update
from gradwire_service.sessions.vectors import VALUES, Vector

PARAMS, SOLVED, START = "params", "solved", "start/"
_ROUND = "round/"


class Cargo(NamedTuple):
    """The arrays that come with an event."""

    vector: Vector | None = None
    """A gradient, or new parameters."""
    solved: Array | None = None
    worked_out: Update | Vector | None = None
    """The update, or the window's new sum, if the process that decided the event has it already."""


class Moment(NamedTuple):
    """What the tensors need to know of the ledger, as it was just before an event."""

    window: Window
    round: Sequence[Arrival]
    probing: bool


class Tensors:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.optimizer = self.new_optimizer()
        self.carry: Array | None = None
        self.hunt_start: Optimizer | None = None
        """The parameters and state that each probe returns to."""
        self.window: Vector | None = None
        """The weighted sum of the gradients that await an update."""
        self.round: dict[str, Vector] = {}
        self.deltas: Vector | None = None
        """Those that led to the current step, kept to answer a resend."""

    def combine(
        self, before: Window, arrivals: Sequence[Arrival], gradients: Sequence[Vector], full: bool
    ) -> Vector:
        """The window's sum with these gradients or, if that fills it, the gradient to update on."""
        total = before.plus(arrivals).weight or 1.0
        takes_mean = full and self.setup.settings.reduce == "mean"
        divisor = total if takes_mean else 1.0
        terms = [Term(self.window, 1.0)] if self.window else []
        terms += [Term(g, a.weight, a.scale) for a, g in zip(arrivals, gradients, strict=True)]
        combined = arithmetic.weighted_sum(terms, divisor)
        if full and not takes_mean and total != 1 and self.setup.has_averages:
            if combined is gradients[0]:  # Which may still be on its way to the store.
                values = arithmetic.copy(combined.packed.values)
                combined = Vector(combined.packed._replace(values=values), combined.hessian)
            for tensor, view in combined.packed.selection.split(combined.packed.values):
                if self.setup.averaged[tensor]:
                    view /= total
        return combined

    def update(self, gradient: Vector, terms: Terms) -> Update:
        return Update(self.setup, self.optimizer, self.carry, gradient, terms)

    def reconfigure(self, setup: Setup) -> None:
        self.setup = setup
        for optimizer in filter(None, (self.optimizer, self.hunt_start)):
            optimizer.reconfigure(setup.rules, setup.group_of, setup.settings.ema)

    def copy(self) -> "Tensors":
        """Without the open round, and sharing nothing that changes in place."""
        copy = Tensors(self.setup)
        _assign(copy.optimizer, _arrays_of(self.optimizer))
        copy.hunt_start = self.hunt_start and self.new_optimizer(_arrays_of(self.hunt_start))
        copy.carry = None if self.carry is None else arithmetic.copy(self.carry)
        copy.window = self.window
        return copy

    def apply(self, event: Event, before: Moment, cargo: Cargo) -> None:
        match event:
            case events.Stepped(arrival, outcome):
                self._fold([arrival], [cargo.vector], outcome, before, cargo)
            case events.Contributed(arrival) if cargo.vector:
                self.round[arrival.worker] = cargo.vector
            case events.Closed(outcome):
                gradients = [self.round.get(arrival.worker) for arrival in before.round]
                self._fold(before.round, gradients, outcome, before, cargo)
                self.round = {}
            case events.Replaced() if cargo.vector:
                self.optimizer.replace_params(cargo.vector.packed.values)
                self.carry = self.hunt_start = self.deltas = None
                self.round = {}
            case events.Rewound():
                self.round, self.deltas = {}, None

    def places(self) -> dict[str, Array]:
        """The arrays that change in place, by their names in a snapshot."""
        return _arrays_of(self.optimizer)

    def sections(self) -> dict[str, memoryview]:
        arrays = {**self.places(), "carry": self.carry}
        if self.hunt_start:
            arrays |= {START + name: array for name, array in _arrays_of(self.hunt_start).items()}
        sections = {name: as_bytes(array) for name, array in arrays.items() if array is not None}
        vectors = {"window/": self.window, "deltas/": self.deltas}
        vectors |= {f"{_ROUND}{worker}/": gradient for worker, gradient in self.round.items()}
        for prefix, vector in vectors.items():
            sections |= vector.sections(prefix) if vector else {}
        return sections

    def take_in(self, sections: Mapping[str, Array]) -> None:
        """The sections of a snapshot that have no place of their own."""
        layout = self.setup.layout
        self.carry = sections["carry"].view(layout.dtype) if "carry" in sections else None
        if START + PARAMS in sections:
            self.hunt_start = self.new_optimizer({n: sections[START + n] for n in self.places()})
        self.window = Vector.stored_in(sections, layout, "window/")
        self.deltas = Vector.stored_in(sections, layout, "deltas/")
        for name in sections:
            if name.startswith(_ROUND) and (prefix := name.removesuffix(VALUES)) != name:
                gradient = Vector.stored_in(sections, layout, prefix)
                assert gradient
                self.round[prefix[len(_ROUND) : -1]] = gradient

    def _fold(
        self,
        arrivals: Sequence[Arrival],
        gradients: Sequence[Vector | None],
        outcome: Outcome | None,
        before: Moment,
        cargo: Cargo,
    ) -> None:
        def combined(full: bool) -> Vector:
            return self.combine(before.window, arrivals, list(filter(None, gradients)), full)

        self.deltas, worked_out = None, cargo.worked_out
        if outcome is None:
            self.window = worked_out if isinstance(worked_out, Vector) else combined(full=False)
            return
        if not before.probing:
            self.hunt_start = None
        elif self.hunt_start is None:
            self.hunt_start = self.new_optimizer(self.places())
        if outcome.terms:
            if not isinstance(worked_out, Update):
                worked_out = self.update(combined(full=True), outcome.terms)
                worked_out.recorded = {} if cargo.solved is None else {SOLVED: cargo.solved}
                worked_out.finish()
            self._make(worked_out)
        elif outcome.result == "restarted" and self.hunt_start is not None:
            _assign(self.optimizer, _arrays_of(self.hunt_start))
            self.carry = None
        self.window = None

    def _make(self, update: Update) -> None:
        update.apply()
        layout = self.setup.layout
        if update.terms.lossy and update.carry.selection.is_everything:
            self.carry = update.carry.values
        elif update.terms.lossy:
            self.carry = np.zeros(layout.size, layout.dtype) if self.carry is None else self.carry
            arithmetic.scatter(update.carry, Packed(layout.everything, self.carry))
        if self.setup.gives_deltas:
            self.deltas = update.deltas

    def new_optimizer(self, arrays: Mapping[str, Array] = {}) -> Optimizer:
        setup = self.setup
        optimizer = Optimizer(setup.layout, setup.rules, setup.group_of, setup.settings.ema)
        _assign(optimizer, arrays)
        return optimizer


def _arrays_of(optimizer: Optimizer) -> dict[str, Array]:
    state = {f"state/{name}": array for name, array in optimizer.arrays().items()}
    return {PARAMS: optimizer.params, **state}


def _assign(optimizer: Optimizer, arrays: Mapping[str, Array]) -> None:
    places = _arrays_of(optimizer)
    for name, array in arrays.items():
        places[name][...] = array.view(places[name].dtype)
