"""One step of `lbfgs`: what an evaluation teaches, and where to go or why to stop.

A run is a chain of line searches. When they stall, it drops its curvature and tries again, unless
the gradient is plainly zero. It converges only after an audit has found that the loss and the
gradient agree, along a line that moves every parameter.
"""

import math

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Ending, Evaluation, Tolerances
from gradwire_service.optim.solvers import directions, endings
from gradwire_service.optim.solvers.audit import Stage, wobble_of
from gradwire_service.optim.solvers.chord import TOO_FAR, Chord
from gradwire_service.optim.solvers.curvature import dot, pair_of
from gradwire_service.optim.solvers.descent_state import State
from gradwire_service.optim.solvers.line_search import LineSearch
from gradwire_service.optim.solvers.precision import Precision

_MOST_CONTRADICTIONS, _MOST_WALLS = 8, 8
_PATIENCE, _MOST_IDLE_STEPS = 20, 60
"""Evaluations without a worthwhile gain: if the model expects none, and whatever it expects."""
_BOLDNESS = 16
"""A step that tests the model aims at this many worthwhile gains."""


class Descent:
    """It lives for one evaluation, and changes the state that it is given."""

    def __init__(self, state: State, box: Box, wanted: Tolerances, most_pairs: int) -> None:
        self.state, self.box, self.wanted, self.most_pairs = state, box, wanted, most_pairs
        self.progress = state.progress
        self.precision = Precision(state, box, wanted.ftol)

    def hear(self, found: Evaluation) -> Array | Ending:
        state, progress, noise = self.state, self.progress, self.precision.noise
        step, chord = found.point - state.point, TOO_FAR
        if found.loss is not None and found.gradient is not None:
            slopes = dot(state.gradient, step), dot(found.gradient, step)
            chord = Chord(found.loss - progress.loss, *slopes)
            if found.loss < progress.lowest_loss:
                progress.lowest_loss = found.loss
                state.lowest_point, state.lowest_gradient = found.point, found.gradient
        if state.audit.stage:
            return self._hear_probe(found, step, chord)
        progress.idle_steps += 1
        if not chord.is_finite and -dot(state.gradient, step) <= self._gain_near_wall:
            progress.walls += 1
            if progress.walls >= _MOST_WALLS:
                return self._stall()
        self._count_contradiction(chord)
        if not state.search.lowers(chord, noise):
            return self._trial() if state.search.back_off(chord, noise) else self._stall()
        assert found.loss is not None
        assert found.gradient is not None
        if pair := pair_of(step, found.gradient - state.gradient, chord, noise):
            state.add_pair(pair)
            state.keep_pairs(self.most_pairs)
        self._move(found.point, found.loss, found.gradient)
        if self._is_unbounded():
            return endings.UNBOUNDED
        if state.search.go_further(chord) and not self._is_within_gtol():
            return self._trial()
        if progress.contradictions > _MOST_CONTRADICTIONS:
            return self._audit(is_final=False)
        return self.new_search(-chord.rise)

    def new_search(self, last_gain: float = math.inf) -> Array | Ending:
        state, progress, worthwhile = self.state, self.progress, self.precision.worthwhile
        if self._is_within_gtol():
            return self._audit(is_final=True)
        diagonal = self._diagonal()
        direction = self._model_step(diagonal)
        if direction is None:
            state.pairs = {}
            is_restart = progress.restart_loss < math.inf
            gain = _BOLDNESS * worthwhile if is_restart else progress.loss
            direction = directions.steepest(state.point, state.gradient, self.box, gain)
            progress.first_gain = progress.first_gain or -dot(state.gradient, direction)
        elif (expected := -dot(state.gradient, direction)) <= worthwhile:
            is_flat = self.precision.is_flat()
            if progress.idle_steps >= self._patience(is_flat, last_gain):
                return self._stall()
            if not is_flat:
                self._soften(diagonal, expected)
                bolder = self._model_step(diagonal)
                direction = direction if bolder is None else bolder
        state.direction, state.search = direction.astype(state.point.dtype), LineSearch()
        return self._trial()

    def _diagonal(self) -> Array:
        """It is zero if no curvature is known."""
        state = self.state
        if not state.pairs:
            return np.zeros(len(state.point))
        diagonal = state.scaling.refit(list(state.pairs.values()), self.precision.free)
        self.progress.term_size = max(0, dot(state.point * diagonal, state.point))
        return diagonal

    def _model_step(self, diagonal: Array) -> Array | None:
        """None if there is no model, or if rounding has spoilt it."""
        state, pairs = self.state, list(self.state.pairs.values())
        if not pairs:
            return None
        step = directions.to_minimum(pairs, diagonal, state.point, state.gradient, self.box)
        return step if -math.inf < dot(state.gradient, step) < 0 else None

    def _soften(self, diagonal: Array, expected: float) -> None:
        """The diagonal may overrate the curvature where no step has yet gone, so test a lower one.

        It is at most what would gain as much if each parameter's unit were its own size.
        """
        state, aim = self.state, _BOLDNESS * self.precision.worthwhile
        diagonal *= expected / aim
        sizes = np.square(state.point, dtype=np.float64)
        reach = dot(sizes * state.gradient * self.precision.free, state.gradient)
        np.fmin(diagonal, (reach / aim or math.inf) / sizes, out=diagonal)

    def _patience(self, is_flat: bool, last_gain: float) -> int:
        """How many idle steps to allow, once the model expects no worthwhile gain."""
        gtol, ftol = self.wanted
        if gtol and not (ftol and last_gain <= self.precision.worthwhile):
            return _PATIENCE  # The slopes can still lead to gtol where the loss shows nothing.
        return 1 if is_flat else min(2 * len(self.state.point) + 4, _PATIENCE)

    def _along(self, length: float) -> Array:
        return self.box.clip(self.state.point + length * self.state.direction)

    def _trial(self) -> Array | Ending:
        state, search = self.state, self.state.search
        point = self._along(search.length)
        if not np.isfinite(point).all():
            return endings.UNBOUNDED
        if self.progress.idle_steps > _MOST_IDLE_STEPS:
            return self._stall()
        if not np.array_equal(point, state.point):
            return point
        return self.new_search() if search.advances and not search.rejections else self._stall()

    def _move(self, point: Array, loss: float, gradient: Array) -> None:
        state, progress = self.state, self.progress
        state.point, progress.loss, state.gradient = point, loss, gradient
        self.precision = Precision(state, self.box, self.wanted.ftol)
        if loss < progress.marked_loss - self.precision.worthwhile:
            progress.marked_loss, progress.idle_steps = loss, 0
            progress.walls = progress.walls if state.search.rejections else 0

    @property
    def _gain_near_wall(self) -> float:
        """If a trial that promised no more than this is not finite, the origin is at a wall."""
        return max(self.precision.limits.negligible, 4 * _BOLDNESS * self.precision.worthwhile)

    def _count_contradiction(self, chord: Chord) -> None:
        """Unless the slope has a peak within a step, the mismatch is under half of the bend."""
        progress, mismatch = self.progress, abs(chord.mismatch)
        if mismatch > max(self.precision.noise, abs(chord.bend)):
            progress.contradictions += 1
        elif mismatch < 0.1 * abs(chord.bend):
            progress.contradictions = max(progress.contradictions - 1, 0)

    def _is_unbounded(self) -> bool:
        progress, vast = self.progress, self.precision.eps**-2
        scale = max(abs(progress.first_loss), progress.first_gain)
        has_sunk = self.precision.gained > vast * scale
        return has_sunk or _largest(self.state.point) > vast * progress.first_size

    def _is_within_gtol(self) -> bool:
        return self.box.steepest(self.state.point, self.state.gradient) <= (self.wanted.gtol or 0)

    def _stall(self) -> Array | Ending:
        """Curvature from far away can hold a run back, so try once more without it."""
        progress, precision = self.progress, self.precision
        if precision.is_flat():
            return self._audit(is_final=True)
        least_gain = self._gain_near_wall if progress.walls else precision.worthwhile
        if progress.loss >= progress.restart_loss - least_gain:
            return endings.NOT_FINITE if progress.walls else self._audit(is_final=True)
        self.state.pairs, progress.restart_loss, progress.idle_steps = {}, progress.loss, 0
        return self.new_search()

    def _audit(self, is_final: bool) -> Array | Ending:
        state, progress, diagonal = self.state, self.progress, self._diagonal()
        rise = state.audit.clear_change(self.precision.limits)
        direction = directions.uphill(state.point, state.gradient, diagonal, self.box, 4 * rise)
        state.direction = np.nan_to_num(direction.astype(state.point.dtype), posinf=1, neginf=-1)
        progress.is_final_audit, progress.contradictions = is_final, 0
        if is_final and np.array_equal(self._along(1), state.point):
            return self._conclude()
        state.audit.begin(1)
        return self._along(1)

    def _hear_probe(self, found: Evaluation, step: Array, chord: Chord) -> Array | Ending:
        audit, limits = self.state.audit, self.precision.limits
        is_repeat = audit.stage == Stage.REPEAT
        if is_repeat and step.any():  # One delta may not reach a point exactly.
            return self.state.point
        excused = (self.wanted.gtol or 0) * _largest(step) if self._is_within_gtol() else 0
        wobble = 0.0
        if found.gradient is not None:
            wobble = wobble_of(self.state.gradient, found.gradient, self.state.direction)
        if ending := audit.hear(chord, limits, excused, wobble):
            return ending
        if not any(chord) and _largest(step) > 0.1 * max(_largest(self.state.point), 1):
            audit.stage = Stage.IDLE  # The loss is level, so no longer probe would show more.
        if audit.stage:
            return self._along(0 if audit.stage == Stage.REPEAT else audit.length)
        return self._conclude() if self.progress.is_final_audit else self.new_search()

    def _conclude(self) -> Array | Ending:
        state, progress = self.state, self.progress
        if progress.lowest_loss < progress.loss - 4 * self.precision.visible:
            # A probe left a saddle, or a trial that was rejected has stayed the lowest.
            self._move(state.lowest_point, progress.lowest_loss, state.lowest_gradient)
            return self.new_search()
        gtol, ftol = self.wanted
        if self._is_within_gtol():
            return endings.AT_PRECISION if gtol is None else endings.within_gtol(gtol)
        return endings.within_ftol(ftol) if ftol else endings.AT_PRECISION


def _largest(vector: Array) -> float:
    return float(abs(vector).max(initial=0))
