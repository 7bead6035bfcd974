"""One step of `newton`: what an evaluation teaches, and whether the run is over."""

import math

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Ending, Tolerances
from gradwire_service.optim.solvers import endings
from gradwire_service.optim.solvers.audit import Stage
from gradwire_service.optim.solvers.trust_checks import Checker
from gradwire_service.optim.solvers.trust_state import EPSILON, Sample, State
from gradwire_service.optim.solvers.trust_steps import Stepper

_MOST_HIDDEN_STEPS = 3
_MOST_IDLE_STEPS = 100
_MOST_TRIES_ON_A_SADDLE = 8
_STUCK = Ending.surrender(
    "no step lowers the loss, though the gradient is not small. Check the hessian, and look for a "
    "kink or a jump in the loss."
)


class Run:
    """It lives for one evaluation, and changes the state that it is given."""

    def __init__(self, state: State, evaluated: Array, box: Box, wanted: Tolerances) -> None:
        self.state, self.evaluated, self.box, self.wanted = state, evaluated, box, wanted
        self.progress = state.progress
        self.stepper, self.checker = Stepper(state, box), Checker(state, box)

    def start(self) -> Array | Ending:
        self.stepper.centre_on(self.state.centre)
        return self._go_on()

    def hear(self, trial: Sample | None) -> Array | Ending:
        state, progress = self.state, self.progress
        # A long delta is rounded, and a point that is to be evaluated again must be hit exactly.
        again = self._point_to_repeat
        if again is not None and not np.array_equal(self.evaluated, again):
            return again
        if progress.is_returning:
            return self._hear_return(trial)
        if progress.is_settling:
            progress.is_settling = False
            return self._conclude()
        if trial and trial.loss < progress.lowest_loss:
            state.lowest_point, progress.lowest_loss = trial.point, trial.loss
        if not state.audit.stage:
            return self._hear_step(trial)
        to = self.checker.hear_probe(trial, self.wanted.gtol or 0)
        return self._go_on() if to is None else to

    def _hear_step(self, trial: Sample | None) -> Array | Ending:
        state, progress, stepper = self.state, self.progress, self.stepper
        progress.idle_steps += 1
        progress.hidden_steps += state.region.promise <= state.noise
        progress.met_wall = progress.met_wall or not trial
        if not state.region.corrections:
            stepper.plan_retreat(trial)
        if trial:
            stepper.learn_curvature(trial)
            is_accepted = stepper.accepts(trial)
            self.checker.weigh(trial, is_accepted)
            if is_accepted:
                self._move(trial)
                return self._go_on()
            if (correction := stepper.correct(trial)) is not None:
                return correction
        stepper.retreat()
        return self._go_on()

    @property
    def _point_to_repeat(self) -> Array | None:
        if self.progress.is_returning:
            return self.state.lowest_point
        is_centre = self.progress.is_settling or self.state.audit.stage == Stage.REPEAT
        return self.state.centre.point if is_centre else None

    @property
    def _ftol_gain(self) -> float:
        return (self.wanted.ftol or 0) * max(abs(self.state.centre.loss), 1)

    @property
    def _steepest(self) -> float:
        return self.box.steepest(self.state.centre.point, self.state.centre.gradient)

    @property
    def _is_steep(self) -> bool:
        """Whether a single parameter promises a gain that is far from negligible."""
        centre, limits = self.state.centre, self.state.limits
        gain = 1e3 * max(limits.negligible, self.state.noise) * self.state.repair.factor
        is_steep = abs(centre.gradient) > math.sqrt(gain) * centre.stiffness
        return bool((is_steep & ~self.box.blocks(centre.point, centre.gradient)).any())

    def _move(self, centre: Sample) -> None:
        progress = self.progress
        progress.last_gain = self.state.centre.loss - centre.loss
        self.stepper.centre_on(centre)
        if centre.loss < progress.marked_loss - 4 * self.state.noise:
            progress.marked_loss, progress.marked_slope = centre.loss, self._steepest
            progress.idle_steps = progress.hidden_steps = progress.met_wall = 0
        elif self.wanted.gtol is not None and self._steepest < progress.marked_slope / 2:
            progress.marked_slope, progress.hidden_steps = self._steepest, 0

    def _go_on(self) -> Array | Ending:
        state, progress, gtol = self.state, self.progress, self.wanted.gtol
        if self.checker.is_urgent:
            return self.checker.begin_audit()
        left = self.stepper.model.gain_left
        is_level = self._steepest <= (gtol or 0)
        if is_level and (
            self.stepper.model.is_convex or state.region.rejections > _MOST_TRIES_ON_A_SADDLE
        ):
            return self._conclude()
        if max(left, progress.last_gain) <= self._ftol_gain:
            return self._conclude()
        unseen = max(EPSILON * abs(state.centre.loss), state.vanishing_gain)
        if left <= unseen and state.region.moves > 1 and gtol is None and not self._is_steep:
            return self._conclude()
        if progress.hidden_steps > _MOST_HIDDEN_STEPS or progress.idle_steps > _MOST_IDLE_STEPS:
            return self._stall()
        point = self.stepper.propose()
        has_sunk = state.gained > max(abs(progress.first_loss), 1) / EPSILON**2
        rounded = point.astype(state.centre.point.dtype)
        if (has_sunk and left == math.inf) or np.isinf(rounded).any():
            return endings.UNBOUNDED
        is_same = np.array_equal(rounded, state.centre.point)
        return self._stall() if is_same or state.region.promise <= state.vanishing_gain else point

    def _stall(self) -> Array | Ending:
        """The steps have shrunk to nothing. That may be the fault of one parameter's scale."""
        progress, is_steep = self.progress, self._is_steep
        if is_steep and not progress.has_rescaled:
            self.stepper.level_scale()
            progress.has_rescaled, progress.hidden_steps, progress.idle_steps = True, 0, 0
            return self._go_on()
        if is_steep and progress.met_wall:
            return endings.NOT_FINITE
        return self._conclude(_STUCK if is_steep else None)

    def _conclude(self, failure: Ending | None = None) -> Array | Ending:
        """Ends the run, unless a doubt remains or a rejected trial was clearly lower."""
        state, progress, (gtol, ftol) = self.state, self.progress, self.wanted
        if self.checker.has_doubts:
            return self.checker.begin_audit()
        clearly = max(4 * state.noise, state.limits.negligible, self._ftol_gain)
        if progress.lowest_loss < state.centre.loss - clearly:
            progress.is_returning = True
            return state.lowest_point
        if gtol is None or self._steepest > gtol:
            return failure or (endings.within_ftol(ftol) if ftol else endings.AT_PRECISION)
        # gtol holds at the centre only. Of losses that tie within rounding, the last is the best.
        if any(np.array_equal(state.centre.point, p) for p in (self.evaluated, state.lowest_point)):
            return endings.within_gtol(gtol)
        progress.is_settling = True
        return state.centre.point

    def _hear_return(self, lowest: Sample | None) -> Array | Ending:
        progress, loss = self.progress, self.state.centre.loss
        if not lowest or lowest.loss > (loss + progress.lowest_loss) / 2:
            return endings.NOISY_LOSS
        progress.is_returning, progress.lowest_loss = False, lowest.loss
        self._move(lowest)
        self.state.region.radius = math.inf
        return self._go_on()
