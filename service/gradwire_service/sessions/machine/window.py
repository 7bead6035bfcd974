"""The gradients that are gathered for an update, and the one that an aggregator makes of them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from gradwire.protocol import buffers
from gradwire.protocol.errors import Invalid, PluginFailed
from gradwire.protocol.layout import Array, Packed, Selection
from gradwire_service.optim.aggregator import BatchAggregator, RunningAggregator, slabs
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.arrays.arithmetic import Term
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.records.steps import Arrival

_COMBINED, _NORMS = "combined", "norms"


def gather(
    state: State,
    arrivals: Sequence[Arrival],
    gradients: Sequence[Vector],
    recorded: Mapping[str, Array] = {},
) -> list[Vector]:
    """What the window holds once these gradients have joined it."""
    if any(arrival.diverged for arrival in arrivals):  # The window will not be used.
        return [Vector.zeros(state.setup.layout.everything)]
    gradients = clipped(state.setup, gradients, recorded)
    if not state.setup.keeps_each_gradient:
        return [_sum(state, arrivals, gradients, 1.0)]
    terms = [Term(g, 1.0, a.scale) for a, g in zip(arrivals, gradients, strict=True)]
    return [*state.tensors.window, *(arithmetic.weighted_sum([term]) for term in terms)]


def combine(
    state: State,
    arrivals: Sequence[Arrival],
    gradients: Sequence[Vector],
    recorded: Mapping[str, Array] = {},
) -> tuple[Vector, Mapping[str, Array]]:
    """The gradient to update on, when these fill the window; and any arrays that replay needs."""
    is_alone = len(arrivals) == 1 and not state.ledger.window.count
    if (
        is_alone
        and state.setup.takes_gradient_as_is
        and arrivals[0].weight == arrivals[0].scale == 1
    ):
        return gradients[0], {}
    aggregator, averaged = state.setup.aggregator, state.setup.averaged
    window = state.ledger.window.plus(arrivals, state.setup.keeps_each_gradient)
    if isinstance(aggregator, BatchAggregator):
        held = gather(state, arrivals, gradients, recorded)
        selection = arithmetic.union(held)
        if (values := recorded.get(_COMBINED)) is None:
            values = _combine_each(aggregator, held, window.weights, selection)
        return Vector(Packed(selection, values)), {_COMBINED: values}
    assert isinstance(aggregator, RunningAggregator)
    divisor = aggregator.divisor(window.weight)
    if privacy := state.setup.privacy:
        if (values := recorded.get(_COMBINED)) is None:
            total = _sum(state, arrivals, clipped(state.setup, gradients, recorded), divisor)
            values = privacy.noised(total.packed, divisor)
        return Vector(Packed(state.setup.layout.everything, values)), {_COMBINED: values}
    combined = _sum(state, arrivals, clipped(state.setup, gradients, recorded), divisor)
    if averaged is not None and divisor != window.weight:  # Averaged tensors always get the mean.
        # The sum may be the gradient's own values, which are stored and may be decided on again.
        if combined.packed.values is gradients[0].packed.values:
            values = arithmetic.copy(combined.packed.values)
            combined = Vector(combined.packed._replace(values=values), combined.extras)
        for tensor, view in combined.packed.selection.split(combined.packed.values):
            if averaged[tensor]:
                view /= window.weight / divisor
    return combined, {}


def options_for(state: State, arrivals: Sequence[Arrival]) -> list[dict[str, Any]]:
    """Which steps' own options apply. One worker's `lr` could undo any bound on its gradient."""
    setup = state.setup
    if not (setup.policy.holds_rounds and (setup.aggregator.is_robust or setup.clip_each)):
        return state.ledger.roll.options_for(arrivals)
    votes = [arrival.options for arrival in arrivals]
    return next((each for each in votes if 2 * votes.count(each) > len(votes)), [])


def terms_of(arrivals: Sequence[Arrival], gradients: Sequence[Vector]) -> list[Term]:
    return [Term(g, a.weight, a.scale) for a, g in zip(arrivals, gradients, strict=True)]


def clipped(
    setup: Setup, gradients: Sequence[Vector], recorded: Mapping[str, Array]
) -> Sequence[Vector]:
    """Within `clip.each`. As under `clip.norm`, averaged tensors neither count nor change."""
    if (bound := setup.clip_each) is None:
        return gradients
    if _NORMS in recorded:
        norms = recorded[_NORMS].view(np.float64).tolist()
    else:
        norms = [setup.norm(gradient.packed).finish() for gradient in gradients]
    pairs = zip(gradients, norms, strict=True)
    return [each if norm <= bound else _scaled(setup, each, bound / norm) for each, norm in pairs]


def recorded_norms(norms: Sequence[float], setup: Setup) -> dict[str, Array]:
    """For a slice, which cannot take the whole gradients' norms itself."""
    return {_NORMS: np.array(norms, np.float64).view(setup.layout.dtype)}


def _scaled(setup: Setup, gradient: Vector, factor: float) -> Vector:
    packed = gradient.packed
    values = buffers.empty(len(packed.values), packed.values.dtype)
    # In float64, since the factor for a huge gradient can be too small for float32.
    np.multiply(packed.values, np.float64(factor), out=values)
    if setup.averaged is not None:
        pairs = zip(*map(packed.selection.split, (packed.values, values)), strict=True)
        for (tensor, given), (_, view) in pairs:
            if setup.averaged[tensor]:
                view[...] = given
    return Vector(packed._replace(values=values), gradient.extras)


def lone_factor(setup: Setup, weight: float) -> float:
    """What a gradient of this weight is multiplied by, if it makes an update alone."""
    if isinstance(aggregator := setup.aggregator, RunningAggregator):
        return weight and weight / aggregator.divisor(weight)
    return 1.0


def _combine_each(
    aggregator: BatchAggregator, held: list[Vector], weights: Sequence[float], selection: Selection
) -> Array:
    counted = list(compress(held, weights))
    if len(counted) < aggregator.fewest_gradients:
        raise Invalid(
            f"{aggregator.name} needs {aggregator.fewest_gradients} gradients of a weight above 0, "
            f"and this update has {len(counted)}."
        )
    values = Vector.blank(selection).packed.values
    row_weights = np.array([weight for weight in weights if weight])
    for columns, matrix in _matrices(aggregator, counted, selection):
        with np.errstate(all="ignore"):
            combined = np.asarray(aggregator.combine(matrix, row_weights))
            if combined.shape != matrix.shape[1:] or combined.dtype.kind not in "fiub":
                raise PluginFailed(
                    f"{aggregator.name} gave {combined.dtype} of shape {combined.shape}. Its "
                    f"combine must return real numbers of shape {matrix.shape[1:]}."
                )
            values[columns] = combined
        if not np.isfinite(values[columns]).all():
            raise Invalid(f"What {aggregator.name} made of these gradients is not finite.")
    return values


def _matrices(
    aggregator: BatchAggregator, gradients: Sequence[Vector], selection: Selection
) -> Iterator[tuple[slice, Array]]:
    """The gradients as rows, whole or a slab at a time, and the columns that each matrix has."""
    if not aggregator.is_columnwise:
        yield slice(None), arithmetic.as_matrix(gradients, selection)
        return
    rows = [arithmetic.widened(gradient.packed, selection).values for gradient in gradients]
    for columns in slabs(selection.size, len(rows) * selection.layout.dtype.itemsize):
        yield columns, np.array([row[columns] for row in rows])


def _sum(
    state: State, arrivals: Sequence[Arrival], gradients: Sequence[Vector], divisor: float
) -> Vector:
    terms = [Term(earlier, 1.0) for earlier in state.tensors.window]
    return arithmetic.weighted_sum(terms + terms_of(arrivals, gradients), divisor)
