"""One step of `newton`: what an evaluation teaches, and whether the run is over."""

import math

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Ending, Tolerances
from gradwire_service.optim.solvers import endings
from gradwire_service.optim.solvers.audit import Limits, Stage
from gradwire_service.optim.solvers.chord import TOO_FAR
from gradwire_service.optim.solvers.trust_state import Sample, State
from gradwire_service.optim.solvers.trust_steps import Stepper

_EPSILON = float(np.finfo(float).eps)
_MOST_CONTRADICTIONS = 4
_MOST_HIDDEN_STEPS = 3
_MOST_IDLE_STEPS = 100


class Run:
    """It lives for one evaluation, and changes the state that it is given."""

    def __init__(self, state: State, box: Box, wanted: Tolerances) -> None:
        self.state, self.box, self.wanted = state, box, wanted
        self.progress, self.stepper = state.progress, Stepper(state, box)

    def start(self) -> Array | Ending:
        self.stepper.centre_on(self.state.centre)
        return self._go_on()

    def hear(self, trial: Sample | None) -> Array | Ending:
        state, progress, stepper = self.state, self.progress, self.stepper
        if progress.is_returning:
            return self._hear_return(trial)
        if trial and trial.loss < progress.lowest_loss:
            state.lowest_point, progress.lowest_loss = trial.point, trial.loss
        if state.audit.stage:
            return self._hear_probe(trial)
        progress.idle_steps += 1
        progress.hidden_steps += state.region.promise <= self.noise
        progress.met_wall = progress.met_wall or not trial
        if not state.region.corrections:
            stepper.plan_retreat(trial)
        if trial:
            stepper.calibrate(trial)
            is_accepted = stepper.accepts(trial, self.noise)
            self._weigh(trial, is_accepted)
            if is_accepted:
                self._move(trial)
                return self._go_on()
            if (correction := stepper.correct(trial, self.noise)) is not None:
                return correction
        stepper.retreat()
        return self._go_on()

    @property
    def noise(self) -> float:
        return max(self.state.centre.rounding, self.state.audit.noise)

    @property
    def gained(self) -> float:
        return self.progress.first_loss - self.state.centre.loss

    @property
    def limits(self) -> Limits:
        rounding, loss = self.state.centre.rounding, abs(self.state.centre.loss)
        negligible = max(rounding, 1e-8 * min(loss, self.gained), self._vanishing_gain * 1e8)
        return Limits(rounding, negligible, 1e-4 * max(loss, min(self.gained, 1)))

    @property
    def _vanishing_gain(self) -> float:
        """A loss that goes to 0 shows ever smaller gains, and there has to be an end to them."""
        return _EPSILON**2 * min(self.gained, 1)

    @property
    def _ftol_gain(self) -> float:
        return (self.wanted.ftol or 0) * max(abs(self.state.centre.loss), 1)

    @property
    def _steepest(self) -> float:
        return self.box.steepest(self.state.centre.point, self.state.centre.gradient)

    def _weigh(self, trial: Sample, is_accepted: bool) -> None:
        """Notes whether the loss and the gradient agree."""
        state, progress, centre = self.state, self.progress, self.state.centre
        step, chord = centre.step_to(trial), centre.chord_to(trial)
        mismatch, noise = abs(chord.mismatch), max(self.noise, trial.rounding)
        # The change in curvature accounts for a twelfth of itself.
        cubic = state.region.factor * abs(step @ (trial.hessian @ step - centre.hessian @ step))
        if mismatch > max(noise, cubic / 4):
            progress.is_doubtful = True
        elif chord.signal > 1e4 * noise and mismatch < 1e-2 * chord.signal:
            progress.is_doubtful = False
        if mismatch > max(noise, cubic, abs(chord.bend)):
            progress.contradictions += 1
        elif mismatch < 0.1 * abs(chord.bend):
            progress.contradictions = max(progress.contradictions - 1, 0)
        if step.any() and (mismatch > noise or not progress.is_doubtful):
            state.direction = -step if is_accepted else step

    def _move(self, centre: Sample) -> None:
        progress = self.progress
        progress.last_gain = self.state.centre.loss - centre.loss
        self.stepper.centre_on(centre)
        if centre.loss < progress.marked_loss - 4 * self.noise:
            progress.marked_loss, progress.marked_slope = centre.loss, self._steepest
            progress.idle_steps = progress.hidden_steps = progress.met_wall = 0
        elif self.wanted.gtol is not None and self._steepest < progress.marked_slope / 2:
            progress.marked_slope, progress.hidden_steps = self._steepest, 0

    def _go_on(self) -> Array | Ending:
        state, progress, model = self.state, self.progress, self.stepper.model
        if progress.contradictions > _MOST_CONTRADICTIONS:
            return self._audit()
        gtol, left = self.wanted.gtol, model.whole.gain if model.is_convex else math.inf
        is_level = self._steepest <= (gtol or 0)
        if is_level and (model.is_convex or state.region.rejections > 8):
            return self._conclude()
        if max(left, progress.last_gain) <= self._ftol_gain:
            return self._conclude()
        unseen = max(_EPSILON * abs(state.centre.loss), self._vanishing_gain)
        if left <= unseen and state.region.moves > 1 and gtol is None:
            return self._conclude()
        if progress.hidden_steps > _MOST_HIDDEN_STEPS or progress.idle_steps > _MOST_IDLE_STEPS:
            return self._stall()
        point = self.stepper.propose()
        has_sunk = self.gained > max(abs(progress.first_loss), 1) / _EPSILON**2
        if (has_sunk and not model.has_minimum) or not np.isfinite(self._rounded(point)).all():
            return endings.UNBOUNDED
        is_same = np.array_equal(self._rounded(point), state.centre.point)
        return self._stall() if is_same or state.region.promise <= self._vanishing_gain else point

    def _rounded(self, point: Array) -> Array:
        return point.astype(self.state.centre.point.dtype)

    def _stall(self) -> Array | Ending:
        """The steps have shrunk to nothing. That may be the fault of one parameter's scale."""
        centre, progress = self.state.centre, self.progress
        free = ~self.box.blocks(centre.point, centre.gradient)
        slopes = abs(centre.gradient[free])
        promise = math.sqrt(1e3 * self.limits.negligible * self.state.region.factor)
        is_steep = (slopes > promise * centre.stiffness[free]).any()
        if is_steep and not progress.has_rescaled:
            self.stepper.level_scale()
            progress.has_rescaled, progress.hidden_steps, progress.idle_steps = True, 0, 0
            return self._go_on()
        return endings.NOT_FINITE if is_steep and progress.met_wall else self._conclude()

    def _conclude(self) -> Array | Ending:
        state, progress, (gtol, ftol) = self.state, self.progress, self.wanted
        if progress.is_doubtful:
            return self._audit()
        clearly = max(4 * self.noise, self.limits.negligible, self._ftol_gain)
        if progress.lowest_loss < state.centre.loss - clearly:
            progress.is_returning = True
            return state.lowest_point
        if gtol is not None and self._steepest <= gtol:
            return endings.within_gtol(gtol)
        return endings.within_ftol(ftol) if ftol else endings.AT_PRECISION

    def _hear_return(self, lowest: Sample | None) -> Array | Ending:
        progress, loss = self.progress, self.state.centre.loss
        if not lowest or lowest.loss > (loss + progress.lowest_loss) / 2:
            return endings.NOISY_LOSS
        progress.is_returning, progress.lowest_loss = False, lowest.loss
        self._move(lowest)
        self.state.region.radius = math.inf
        return self._go_on()

    def _audit(self) -> Array:
        state, centre = self.state, self.state.centre
        slope = abs(centre.gradient @ state.direction)
        bend = state.region.factor * abs(state.direction @ centre.hessian @ state.direction)
        clear = 400 * max(self.noise, self.limits.negligible)
        state.audit.begin(float(min(clear / slope, np.sqrt(clear / bend), 1e4)))
        return self._probe()

    def _probe(self) -> Array:
        state = self.state
        length = 0 if state.audit.stage == Stage.REPEAT else state.audit.length
        return self.box.clip(state.centre.point + length * state.direction)

    def _hear_probe(self, probe: Sample | None) -> Array | Ending:
        centre, gtol = self.state.centre, self.wanted.gtol or 0
        excused = 0.0
        if probe and self._steepest <= gtol:
            excused = gtol * float(abs(centre.step_to(probe)).max())
        chord = centre.chord_to(probe) if probe else TOO_FAR
        if ending := self.state.audit.hear(chord, self.limits, excused):
            return ending
        if self.state.audit.stage:
            return self._probe()
        self.progress.is_doubtful = self.progress.contradictions = 0
        return self._go_on()
