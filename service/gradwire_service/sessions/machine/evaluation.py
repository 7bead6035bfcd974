"""A full window, read as one evaluation of the session's objective at its current point."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Selection
from gradwire_service.optim import Box, Evaluation
from gradwire_service.optim.rules.newton import HESSIAN
from gradwire_service.sessions.arrays import arithmetic
from gradwire_service.sessions.arrays.vectors import Vector
from gradwire_service.sessions.machine import window
from gradwire_service.sessions.machine.setup import Setup
from gradwire_service.sessions.machine.state import State
from gradwire_service.sessions.machine.stopping import Reading
from gradwire_service.sessions.records.steps import Arrival, Window


class Found(NamedTuple):
    values: Evaluation
    reading: Reading
    box: Box
    """Where a solver may go from here."""
    given_loss: float | None
    """As the callers sent it, for the history."""


def point_of(state: State) -> Array:
    """A copy of the parameters. A start in float32 may be one rounding outside its bounds."""
    params, bounding = state.tensors.optimizer.params, state.setup.bounding
    return bounding.box.clip(params) if bounding else arithmetic.copy(params)


@np.errstate(all="ignore")
def evaluate(
    state: State, arrivals: Sequence[Arrival], gradients: Sequence[Vector], totals: Window
) -> Found:
    # A solver keeps the point, so it needs a copy. A rule's tolerances only look at it.
    setup, params = state.setup, state.tensors.optimizer.params
    point = point_of(state) if setup.bounding or state.goal.solver else params
    nothing = Evaluation(point, None, None), Reading(None, None, point.itemsize), setup.box
    if totals.diverged:
        return Found(*nothing, None)
    with suppress(Invalid):  # An aggregator's refusal comes again in the rule's update.
        combined, _ = window.combine(state, arrivals, gradients)
        if values := _of_objective(state, combined, totals, point):
            reading = Reading(values.loss, _slope(setup, values), point.itemsize)
            box = _box(setup, combined.packed.selection, point)
            return Found(values, reading, box, totals.loss)
    return Found(*nothing, totals.loss)


def _of_objective(state: State, given: Vector, totals: Window, point: Array) -> Evaluation | None:
    """None if any part is not finite."""
    setup, objective, loss = state.setup, state.goal.objective, None
    if totals.loss is not None and totals.loss_weight == totals.weight:  # It needs every share.
        # A sum of gradients is the gradient of the sum of the losses.
        loss = objective.loss(totals.loss * window.lone_factor(setup, totals.weight), point)
    gradient = objective.gradient(given, point)
    if (hessian := given.extras.get(HESSIAN.name)) is not None:
        hessian = objective.hessian(hessian, getattr(setup.settings.optimizer, "damping", 0.0))
    parts = (part for part in (loss, gradient, hessian) if part is not None)
    is_finite = all(np.isfinite(part).all() for part in parts)
    is_whole = setup.extras.keys() <= given.extras.keys()
    return Evaluation(point, loss, gradient, hessian) if is_finite and is_whole else None


def _slope(setup: Setup, values: Evaluation) -> float:
    gradient = values.gradient
    assert gradient is not None
    if setup.averaged is not None:  # What is sent for a buffer is no slope of the loss.
        gradient = np.where(setup.averaged.repeat(setup.layout.sizes), 0, gradient)
    if setup.bounding:
        return setup.box.steepest(values.point, gradient)
    return float(max(gradient.max(initial=0), -gradient.min(initial=0)))


def _box(setup: Setup, sent: Selection, point: Array) -> Box:
    """A tensor that no gradient has is held where it is, since the loss may yet depend on it."""
    if sent.is_everything:
        return setup.box
    is_free = np.isin(np.arange(len(setup.layout)), sent.tensors).repeat(setup.layout.sizes)
    return Box(*(np.where(is_free, side, point) for side in setup.box))
