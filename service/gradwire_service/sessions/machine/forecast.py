"""The update that some gradients will make, worked out while they are still arriving.

A forecast is only a guess at who takes part, with what weights and options. The commit uses its
work if the guess was right, and the `basis` tells callers whether their previews are final.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array
from gradwire_service.optim.aggregator import RunningAggregator
from gradwire_service.sessions.arrays.arithmetic import DenseSum
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.config.fields import RawFields
from gradwire_service.sessions.config.rules import options_by_rule
from gradwire_service.sessions.machine import window
from gradwire_service.sessions.machine.preview import Preview, hyperparameters_for
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.workers.policy import Apply
from gradwire_service.sessions.records.steps import Arrival, Window


@dataclass(frozen=True, eq=False)
class Share:
    """One caller's gradient, which may not be filled in yet."""

    arrival: Arrival
    vector: Vector


class Forecast:
    """Only `Tensors.forecasts` may keep it, since it holds the optimizer and every gradient.

    It must not refer to its shares, whose end it is dropped at.
    """

    def __init__(self, state: State, shares: Sequence[Share], divisor: float, norm: float) -> None:
        arrivals, gradients = [share.arrival for share in shares], [s.vector for s in shares]
        self._terms = window.terms_of(arrivals, gradients)
        self.options = state.ledger.roll.options_for(arrivals)
        self.sum = DenseSum(self._terms, divisor)
        is_lossy = state.setup.rounds_deltas_of(gradients)
        hyperparameters = hyperparameters_for(state, self.options, norm, is_lossy)
        self.preview = Preview(state, self.sum.vector, hyperparameters, gradients)
        self.basis = self.preview.basis = self.preview.basis_for(state, arrivals)

    def is_of(self, arrivals: Sequence[Arrival], gradients: Sequence[Vector]) -> bool:
        """Whether these are its very gradients, with the same weights."""
        terms = window.terms_of(arrivals, gradients)
        return len(terms) == len(self._terms) and all(
            own.vector is term.vector and (own.weight, own.scale) == (term.weight, term.scale)
            for own, term in zip(self._terms, terms, strict=True)
        )

    def has_finished_with(self, gradient: Vector) -> bool:
        return self._terms[0].vector is gradient and self.preview.is_finished

    def work_out(self, start: int, stop: int) -> Vector | None:
        """The deltas, once every share has this stretch. None if they will be refused."""
        self.sum.work_out(start, stop)
        self.preview.work_out(start, stop)
        return self.preview.deltas if self.preview.is_finite else None

    def params_after(self, state: State, start: int, stop: int) -> Array:
        """For a stretch that is worked out, of a gradient that covers every tensor."""
        deltas = self.preview.deltas.packed.values
        params: Array = state.tensors.optimizer.params[start:stop] + deltas[start:stop]
        return params


def share_of(state: State, vector: Vector, fields: RawFields, upload: str) -> Share | None:
    """What a gradient will be once it is in, unless its commit is going to be refused."""
    setup, step = state.setup, state.ledger.step if fields.step is None else fields.step
    with suppress(Invalid):
        worker = setup.policy.caller(fields.worker, fields.step)
        options = options_by_rule(fields, setup.settings.groups, setup.rules)
        arrival = Arrival(worker, step, "", 0.0, upload, fields.weight, options=options)
        return Share(arrival, vector)
    return None


def of_one(state: State, share: Share, fields: RawFields, now: float) -> Forecast | None:
    """For a gradient that makes an update alone, if its later parts cannot change the earlier."""
    setup, ledger, arrival = state.setup, state.ledger, share.arrival
    if setup.duplex == "deltas":
        is_possible = arrival.step == ledger.step
    else:
        is_asked = setup.duplex == fields.duplex == "params" and arrival.step <= ledger.step
        is_possible = is_asked and share.vector.packed.selection.is_everything
    if not is_possible or (setup.clip_norm is not None and fields.clip_norm is None):
        return None
    placement = setup.policy.place(ledger, arrival, None, now)
    if not isinstance(placement, Apply):
        return None
    factor = window.lone_factor(setup, arrival.weight) * placement.arrival.scale
    norm = factor * (fields.clip_norm or 0)
    return _keep(state, _begin(state, [Share(placement.arrival, share.vector)], norm), [share])


def of_round(state: State, arriving: Mapping[str, Share]) -> Forecast | None:
    """For the open round, once these workers have joined it. One that is under way is reused."""
    return _keep(state, _for_round(state, arriving), arriving.values())


def _keep(state: State, forecast: Forecast | None, shares: Iterable[Share]) -> Forecast | None:
    """For as long as one of these shares lasts, whose upload has reserved the memory."""
    for share in shares:
        if forecast:
            state.tensors.forecasts[share] = forecast
        else:
            state.tensors.forecasts.pop(share, None)
    return forecast


def _for_round(state: State, arriving: Mapping[str, Share]) -> Forecast | None:
    setup, ledger, latest = state.setup, state.ledger, state.ledger.history.latest
    if any(arrival.diverged for arrival in ledger.round):
        return None
    held = {each.worker: Share(each, state.tensors.round[each.worker]) for each in ledger.round}
    # A round is summed in order of name.
    shares = [held.get(name) or arriving[name] for name in sorted({*held, *arriving})]
    arrivals, gradients = [share.arrival for share in shares], [share.vector for share in shares]
    options = state.ledger.roll.options_for(arrivals)
    if forecast := state.tensors.forecast_of(arrivals, gradients, options):
        return forecast
    # The round's norm is known only at its end. Guess that the clip will do what it did last time.
    last_norm = (latest and latest.grad_norm) or 0.0
    will_clip = setup.clip_norm is not None and last_norm > setup.clip_norm
    return None if will_clip or setup.duplex != "round" else _begin(state, shares, 0.0)


def _begin(state: State, shares: Sequence[Share], norm: float) -> Forecast | None:
    setup, selection = state.setup, shares[0].vector.packed.selection
    weight = Window().plus([share.arrival for share in shares]).weight
    is_alike = all(selection.same_as(share.vector.packed.selection) for share in shares)
    if state.ledger.window.count or not (weight and is_alike) or selection.rows:
        return None
    if setup.wiring.has_seams(selection):
        return None
    assert isinstance(setup.aggregator, RunningAggregator)
    divisor = setup.aggregator.divisor(weight)
    if setup.averaged is not None and divisor != weight:  # Those tensors need another divisor.
        return None
    with suppress(Invalid):  # The commit will say why.
        return Forecast(state, shares, divisor, norm)
    return None
