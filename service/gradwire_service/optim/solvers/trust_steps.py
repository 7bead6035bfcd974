"""Where `newton` goes next: a trust region that may correct a failed step before it retreats.

The region has no edge until a step fails, so a convex quadratic takes one step. A long step in a
curved valley lands on the valley's wall. If the model there says that the floor is lower than the
centre, a correction goes down to it, and the two count as one step.

Moré 1978, "The Levenberg-Marquardt algorithm: implementation and theory". Chamberlain, Powell,
Lemaréchal and Pedersen 1982, "The watchdog technique for forcing convergence in algorithms for
constrained optimization".
"""

import math
from functools import cached_property

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.box import Box
from gradwire_service.optim.solvers.quadratic_model import QuadraticModel
from gradwire_service.optim.solvers.trust_state import Sample, State, without_zeros

# Shares of its promise that a step has gained.
_ENOUGH = 0.1
_POOR = 0.25
_GOOD = 0.75
_GOOD_IF_CORRECTED = 0.5
_EXACT_WITHIN = 1e-3

_GROWTH = 2.0
_GROWTH_IF_CORRECTED = 1.5
_FIRST_RADIUS = 0.1
_PLATEAU = 0.1  # The share of its slope and stiffness below which a parameter is being lost.

_MOST_CORRECTIONS = 3
# Lengths, as shares of the failed step. A long correction would itself climb the valley's wall.
_CORRECTION = 0.2
_CORRECTION_WITH_NO_EDGE = 0.6


class Stepper:
    """It lives for one evaluation, and changes the state that it is given."""

    def __init__(self, state: State, box: Box) -> None:
        self.state, self.region, self.box = state, state.region, box

    @cached_property
    def model(self) -> QuadraticModel:
        """The model at the centre. It is first asked for once the last trial has been judged."""
        return self._model_at(self.state.centre, self.state.scale)

    def propose(self) -> Array:
        region, model = self.region, self.model
        if not region.has_edge and not model.has_minimum:
            region.radius = self._slope_length() or math.sqrt(max(abs(self.state.centre.loss), 1))
        step = model.within(region.radius)
        region.length, region.promise, region.corrections = step.length, step.gain, 0
        return self.box.clip(self.state.centre.point + step.vector)

    def accepts(self, trial: Sample) -> bool:
        """Judges a trial, and fits the radius to one that passes."""
        region, centre = self.region, self.state.centre
        chord = centre.chord_to(trial)
        by_slopes = -(chord.first_slope + chord.last_slope) / 2
        # Where the loss is too coarse to show the gain, the slopes still can.
        is_hidden = max(region.promise, abs(chord.rise)) <= self.state.noise
        share = np.divide(by_slopes if is_hidden else -chord.rise, region.promise)
        needed = _ENOUGH if region.has_edge or region.corrections else _GOOD
        if not share > needed or self._loses_a_parameter(trial, share):
            return False
        if region.corrections:
            growth = _GROWTH_IF_CORRECTED if share > _GOOD_IF_CORRECTED else 0
            region.radius = max(region.radius, growth * region.length)
        elif share > _GOOD:
            growth = _GROWTH if abs(share - 1) > _EXACT_WITHIN else _GROWTH**2
            region.radius = max(region.radius, growth * region.length)
        elif share < _POOR:
            region.radius = region.length / 2
        return True

    def centre_on(self, centre: Sample) -> None:
        state = self.state
        state.centre, self.region.rejections = centre, 0
        self.region.moves += 1
        scale = np.maximum(centre.stiffness, state.scale)
        # A parameter with a slope and no curvature gets a scale at which the loss would reach 0.
        sloped = (scale == 0) & (centre.gradient != 0)
        slope = np.linalg.norm(centre.gradient[sloped].astype(float))
        scale[sloped] = slope / math.sqrt(max(abs(centre.loss), 1))
        state.scale = scale

    def correct(self, trial: Sample) -> Array | None:
        """A step on from a failed trial, if its model promises a point well below the centre."""
        region, centre = self.region, self.state.centre
        is_failing = region.corrections and trial.loss > region.corrected_loss
        is_first = region.moves == 1 and not region.rejections
        if is_first or is_failing or region.corrections >= _MOST_CORRECTIONS:
            return None
        if region.promise <= self.state.noise or self._loses_a_parameter(trial, 0):
            return None
        scale = np.maximum(self.state.scale, trial.stiffness)
        length = float(np.linalg.norm(scale * centre.step_to(trial)))
        share = _CORRECTION if region.has_edge else _CORRECTION_WITH_NO_EDGE
        step = self._model_at(trial, scale).within(share * length)
        if not trial.loss - step.gain < centre.loss - _GOOD_IF_CORRECTED * region.promise:
            return None
        region.corrections += 1
        region.corrected_loss = trial.loss
        return self.box.clip(trial.point + step.vector)

    def plan_retreat(self, trial: Sample | None) -> None:
        """Shortens the step to the lowest point of a parabola through its trial, within limits."""
        region, share = self.region, 0.1
        if trial:
            chord = self.state.centre.chord_to(trial)
            lowest = np.divide(chord.first_slope, 2 * (chord.first_slope - chord.rise))
            shortest = 0.25 if region.rejections < 3 else 0.1
            share = min(lowest, 0.5) if lowest > 0.25 else shortest
        region.retreat = share * region.length
        if not region.has_edge and region.moves == 1:
            region.retreat = min(region.retreat, _FIRST_RADIUS * self._slope_length())

    def retreat(self) -> None:
        self.region.radius = self.region.retreat
        self.region.rejections += 1

    def learn_curvature(self, trial: Sample) -> None:
        state, centre = self.state, self.state.centre
        if self.region.promise <= state.noise:  # The gradient's change may be only rounding.
            return
        step, change = centre.step_to(trial), trial.gradient.astype(float) - centre.gradient
        expected = np.stack([centre.hessian @ step, trial.hessian @ step])
        scale = without_zeros(np.maximum(centre.stiffness, trial.stiffness))
        state.repair = state.repair.after(step, change, expected, scale)

    def level_scale(self) -> None:
        """Weighs all parameters alike, as their own scales have led nowhere."""
        self.state.scale = np.full_like(self.state.scale, self.state.scale.max())
        self.region.radius, self.region.rejections = self._slope_length(), 0
        vars(self).pop("model", None)

    def _loses_a_parameter(self, trial: Sample, share: float) -> bool:
        """Whether one has run onto a plateau, as a rate does, from where it would not return."""
        centre = self.state.centre
        on_bound = (trial.point <= self.box.low) | (trial.point >= self.box.high)
        if (on_bound & (trial.point != centre.point)).any() or abs(1 - share) < _EXACT_WITHIN:
            return False
        limit = _PLATEAU * math.sqrt(min(abs(1 - share), 1))
        is_flat = trial.stiffness < limit * centre.stiffness
        return bool((is_flat & (abs(trial.gradient) < limit * abs(centre.gradient))).any())

    def _slope_length(self) -> float:
        """The length of Newton's step if the parameters did not interact."""
        centre = self.state.centre
        free = ~self.box.blocks(centre.point, centre.gradient)
        return float(np.linalg.norm((centre.gradient / without_zeros(self.state.scale))[free]))

    def _model_at(self, at: Sample, scale: Array) -> QuadraticModel:
        hessian = self.state.repair.applied_to(at.hessian)
        return QuadraticModel(at.point, at.gradient, hessian, without_zeros(scale), self.box)
