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
from gradwire_service.optim.solvers.trust_state import Sample, State

# Shares of its promise that a step has gained.
_ENOUGH = 0.1
_POOR = 0.25
_GOOD = 0.75
_BOLD = 0.75

_GROWTH = 2.0
_CORRECTED_GOOD = 0.5
_CORRECTED_GROWTH = 1.5
_MOST_CORRECTIONS = 3
_CORRECTION_LENGTH = 0.6
_WORTH_CORRECTING = 0.5
_FIRST_RADIUS = 0.1
_SCALE_MEMORY = 0.8
_EVAPORATED = 0.1
_MATCH = 0.1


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
        if region.radius == math.inf and not model.has_minimum:
            region.radius = self._slope_length() or math.sqrt(max(abs(self.state.centre.loss), 1))
        step = model.within(region.radius)
        region.length, region.promise, region.corrections = step.length, step.gain, 0
        return self.box.clip(self.state.centre.point + step.vector)

    def accepts(self, trial: Sample, noise: float) -> bool:
        """Judges a trial, and fits the radius to one that passes."""
        region, centre = self.region, self.state.centre
        chord = centre.chord_to(trial)
        by_slopes = -(chord.first_slope + chord.last_slope) / 2
        is_hidden = max(region.promise, abs(chord.rise)) <= noise
        share = np.divide(by_slopes if is_hidden else -chord.rise, region.promise)
        is_bold = region.radius == math.inf and not region.corrections
        if not share > (_BOLD if is_bold else _ENOUGH) or self._loses_a_parameter(trial, share):
            return False
        if region.corrections:
            growth = _CORRECTED_GROWTH if share > _CORRECTED_GOOD else 0
            region.radius = max(region.radius, growth * region.length)
        elif share > _GOOD:
            growth = _GROWTH if abs(share - 1) > 1e-3 else _GROWTH**2
            region.radius = max(region.radius, growth * region.length)
        elif share < _POOR:
            region.radius = region.length / 2
        return True

    def centre_on(self, centre: Sample) -> None:
        state, stiffness = self.state, centre.stiffness * math.sqrt(self.region.factor)
        state.centre, self.region.rejections = centre, 0
        self.region.moves += 1
        scale = np.where(stiffness, np.maximum(stiffness, _SCALE_MEMORY * state.scale), state.scale)
        # A parameter with a slope and no curvature gets a scale at which the loss would reach 0.
        sloped = (scale == 0) & (centre.gradient != 0)
        slope = np.linalg.norm(centre.gradient[sloped].astype(float))
        scale[sloped] = slope / math.sqrt(max(abs(centre.loss), 1))
        state.scale = scale

    def correct(self, trial: Sample, noise: float) -> Array | None:
        """A step on from a failed trial, if its model promises a point well below the centre."""
        region, centre = self.region, self.state.centre
        is_failing = region.corrections and trial.loss > region.corrected_loss
        is_first = region.moves == 1 and not region.rejections
        if is_first or is_failing or region.corrections >= _MOST_CORRECTIONS:
            return None
        if region.promise <= noise or self._loses_a_parameter(trial, 0):
            return None
        scale = np.maximum(self.state.scale, trial.stiffness * math.sqrt(region.factor))
        length = float(np.linalg.norm(scale * centre.step_to(trial)))
        step = self._model_at(trial, scale).within(_CORRECTION_LENGTH * length)
        if not trial.loss - step.gain < centre.loss - _WORTH_CORRECTING * region.promise:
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
            share = min(lowest, 0.5) if lowest > 0.25 else 0.25 if region.rejections < 3 else 0.1
        region.retreat = share * region.length
        if region.radius == math.inf and region.moves == 1:
            region.retreat = min(region.retreat, _FIRST_RADIUS * self._slope_length())

    def retreat(self) -> None:
        self.region.radius = self.region.retreat
        self.region.rejections += 1

    def calibrate(self, trial: Sample) -> None:
        """Learns of Hessians that are a constant times the true ones, as JᵀJ is for Σr²."""
        centre, weights = self.state.centre, _known(self.state.scale)
        step = centre.step_to(trial)
        change = (trial.gradient.astype(float) - centre.gradient) / weights
        first, last = (each.hessian @ step / weights for each in (centre, trial))
        factor = float(2 * (change @ (first + last)) / ((first + last) @ (first + last)))
        error = max(np.linalg.norm(change - factor * each) for each in (first, last))
        if 0 < factor < math.inf and error < _MATCH * np.linalg.norm(change):
            self.region.factor = 1.0 if abs(factor - 1) < _MATCH else factor

    def level_scale(self) -> None:
        """Weighs all parameters alike, as their own scales have led nowhere."""
        self.state.scale = np.full_like(self.state.scale, self.state.scale.max())
        self.region.radius, self.region.rejections = self._slope_length(), 0
        vars(self).pop("model", None)

    def _loses_a_parameter(self, trial: Sample, share: float) -> bool:
        """Whether one has run onto a plateau, as a rate does, from where it would not return."""
        centre = self.state.centre
        on_bound = (trial.point <= self.box.low) | (trial.point >= self.box.high)
        if (on_bound & (trial.point != centre.point)).any() or abs(1 - share) < 1e-3:
            return False
        limit = _EVAPORATED * math.sqrt(min(abs(1 - share), 1))
        is_flat = trial.stiffness < limit * centre.stiffness
        return bool((is_flat & (abs(trial.gradient) < limit * abs(centre.gradient))).any())

    def _slope_length(self) -> float:
        """The length of Newton's step if the parameters did not interact."""
        centre = self.state.centre
        free = ~self.box.blocks(centre.point, centre.gradient)
        return float(np.linalg.norm((centre.gradient / _known(self.state.scale))[free]))

    def _model_at(self, at: Sample, scale: Array) -> QuadraticModel:
        factor = self.region.factor
        return QuadraticModel(at.point, at.gradient, at.hessian, factor, _known(scale), self.box)


def _known(scale: Array) -> Array:
    return np.where(scale, scale, scale.max() or 1)
