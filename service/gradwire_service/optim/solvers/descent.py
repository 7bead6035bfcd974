"""One step of `lbfgs`: what an evaluation teaches, and where to go or why to stop."""

import math

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Ending, Evaluation, Tolerances
from gradwire_service.optim.solvers import curvature, endings
from gradwire_service.optim.solvers.audit import Limits, Stage
from gradwire_service.optim.solvers.chord import TOO_FAR, Chord
from gradwire_service.optim.solvers.descent_state import State
from gradwire_service.optim.solvers.line_search import LineSearch


class Descent:
    """It lives for one evaluation, and changes the state that it is given."""

    def __init__(self, state: State, box: Box, wanted: Tolerances, most_pairs: int) -> None:
        self.state, self.box, self.wanted, self.most_pairs = state, box, wanted, most_pairs
        self.progress = state.progress
        self.eps = float(np.finfo(state.point.dtype).eps)
        self._measure_rounding()

    def _measure_rounding(self) -> None:
        state = self.state
        free = ~self.box.blocks(state.point, state.gradient)
        of_point = float(np.linalg.norm((state.gradient * state.point * free).astype(np.float64)))
        self.rounding = self.eps * (4 * abs(self.progress.loss) + of_point)

    @property
    def noise(self) -> float:
        return max(self.rounding, self.state.audit.noise)

    @property
    def gained(self) -> float:
        return self.progress.first_loss - self.progress.loss

    def hear(self, found: Evaluation) -> Array | Ending:
        state, progress = self.state, self.progress
        step, chord = found.point - state.point, TOO_FAR
        if found.loss is not None and found.gradient is not None:
            slopes = float(state.gradient @ step), float(found.gradient @ step)
            chord = Chord(found.loss - progress.loss, *slopes)
        if state.audit.stage:
            return self._hear_probe(found, step, chord)
        progress.idle_steps += 1
        progress.met_wall = progress.met_wall or not chord.is_finite
        self._weigh(chord)
        if not state.search.lowers(chord, self.noise):
            return self._trial() if state.search.back_off(chord, self.noise) else self._stall()
        self._move(found, step)
        if self._is_unbounded():
            return endings.UNBOUNDED
        if state.search.go_further(chord) and not self._within_gtol():
            return self._trial()
        if progress.contradictions > 8:
            return self._audit()
        return self.new_search(-chord.rise)

    def _weigh(self, chord: Chord) -> None:
        """Notes whether the loss and the gradient agree."""
        progress, mismatch = self.progress, abs(chord.mismatch)
        if mismatch > max(self.noise, 1e-4 * chord.signal):
            progress.is_doubtful = True
        elif chord.signal > 1e4 * self.noise:
            progress.is_doubtful = False
        if mismatch > max(self.noise, abs(chord.bend)):
            progress.contradictions += 1
        elif mismatch < 0.1 * abs(chord.bend):
            progress.contradictions = max(progress.contradictions - 1, 0)

    def _move(self, found: Evaluation, step: Array) -> None:
        assert found.loss is not None
        assert found.gradient is not None
        state, progress = self.state, self.progress
        if pair := curvature.pair_of(step, found.gradient - state.gradient):
            state.pairs = [*state.pairs, pair][-self.most_pairs :]
        state.point, state.gradient, progress.loss = found.point, found.gradient, found.loss
        progress.longest_step = max(progress.longest_step, _largest(step))
        self._measure_rounding()
        if progress.loss < progress.marked_loss - 4 * self.noise:
            progress.marked_loss = progress.loss
            progress.idle_steps = progress.has_restarted = 0

    def _is_unbounded(self) -> bool:
        progress, vast = self.progress, self.eps**-2
        has_sunk = self.gained > vast * max(abs(progress.first_loss), progress.first_gain)
        return has_sunk or progress.longest_step > vast * progress.first_size

    def _within_gtol(self) -> bool:
        return self.box.steepest(self.state.point, self.state.gradient) <= (self.wanted.gtol or 0)

    def new_search(self, last_gain: float = math.inf) -> Array | Ending:
        state, progress = self.state, self.progress
        if self._within_gtol():
            return self._conclude()
        direction = curvature.direction(state.pairs, state.point, state.gradient, self.box)
        if not state.pairs or not -math.inf < state.gradient @ direction < 0:
            state.pairs = []
            direction = curvature.direction([], state.point, state.gradient, self.box)
            direction /= _largest(direction)
            direction /= np.linalg.norm(direction)
        expected = -float(state.gradient @ direction)
        progress.first_gain = progress.first_gain or expected
        has_vanished = abs(progress.loss) < self.eps**2 * self.gained
        if has_vanished and _largest(direction) < self.eps * progress.longest_step:
            progress.has_restarted = True
            return self._stall()
        if max(expected, last_gain) <= self._ftol_gain() or (
            progress.idle_steps > (20 if self.wanted.gtol else 3) and expected <= self.noise
        ):
            return self._stall()
        state.direction, state.search, progress.met_wall = direction, LineSearch(), False
        return self._trial()

    def _ftol_gain(self) -> float:
        return (self.wanted.ftol or 0) * max(abs(self.progress.loss), 1)

    def _along(self, length: float) -> Array:
        return self.box.clip(self.state.point + length * self.state.direction)

    def _trial(self) -> Array | Ending:
        point = self._along(self.state.search.length)
        if self.progress.idle_steps > 60 or np.array_equal(point, self.state.point):
            if self.state.search.advances and not self.state.search.rejections:
                return self.new_search()
            return self._stall()
        return point if np.isfinite(point).all() else endings.UNBOUNDED

    def _stall(self) -> Array | Ending:
        self.progress.is_stalled = True
        return self._conclude()

    def _conclude(self) -> Array | Ending:
        state, progress = self.state, self.progress
        if progress.is_doubtful:
            return self._audit()
        if self._within_gtol():
            gtol = self.wanted.gtol
            return endings.AT_PRECISION if gtol is None else endings.within_gtol(gtol)
        if not progress.has_restarted:
            progress.has_restarted, progress.is_stalled, progress.idle_steps = True, False, 0
            state.pairs = []
            return self.new_search()
        if progress.met_wall and state.search.too_long * _largest(state.direction) < math.sqrt(
            self.eps
        ) * _largest(state.point):
            return endings.NOT_FINITE
        ftol = self.wanted.ftol
        return endings.within_ftol(ftol) if ftol else endings.AT_PRECISION

    def _audit(self) -> Array:
        state = self.state
        if np.array_equal(self._along(1e10), state.point):
            state.direction = -state.direction
        shortest = 1e3 * self.eps * _largest(state.point * (state.direction != 0))
        state.audit.begin(max(state.search.length, shortest / _largest(state.direction)))
        return self._along(state.audit.length)

    def _hear_probe(self, found: Evaluation, step: Array, chord: Chord) -> Array | Ending:
        audit, progress, loss = self.state.audit, self.progress, abs(self.progress.loss)
        negligible = max(self.rounding, 1e-8 * min(loss, self.gained), self.eps**1.5 * self.gained)
        limits = Limits(self.rounding, negligible, 1e-4 * max(loss, self.gained))
        excused = (self.wanted.gtol or 0) * _largest(step) if self._within_gtol() else 0
        if ending := audit.hear(chord, limits, excused):
            return ending
        if audit.stage:
            return self._along(0 if audit.stage == Stage.REPEAT else audit.length)
        progress.is_doubtful = progress.contradictions = 0
        if progress.is_stalled or self._within_gtol():
            return self._conclude()
        return self.new_search()


def _largest(vector: Array) -> float:
    return float(abs(vector).max())
