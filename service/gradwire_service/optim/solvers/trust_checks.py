"""How `newton` makes sure that the caller's loss and gradient agree, before it claims a minimum.

The run's own steps raise or settle doubts. An audit then probes whatever is still in doubt.
"""

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Ending
from gradwire_service.optim.solvers.audit import Stage, wobble_of
from gradwire_service.optim.solvers.chord import TOO_FAR
from gradwire_service.optim.solvers.trust_state import Sample, State, without_zeros

_MOST_CONTRADICTIONS = 4
_LONGEST_PROBE = 1e4


class Checker:
    """It lives for one evaluation, and changes the state that it is given."""

    def __init__(self, state: State, box: Box) -> None:
        self.state, self.doubts, self.box = state, state.doubts, box

    @property
    def is_urgent(self) -> bool:
        """Whether the run should be audited now, and not only when it ends."""
        return self.doubts.contradictions > _MOST_CONTRADICTIONS

    @property
    def has_doubts(self) -> bool:
        is_open = self.doubts.has_mismatch or self.doubts.has_unchecked_slope
        return bool(is_open and self._movable.any())

    def weigh(self, trial: Sample, is_accepted: bool) -> None:
        """Notes whether the slopes at both ends of a step explain its change in the loss."""
        state, doubts, centre = self.state, self.doubts, self.state.centre
        step, chord = centre.step_to(trial), centre.chord_to(trial)
        mismatch, noise = abs(chord.mismatch), max(state.noise, trial.rounding)
        # A change in curvature causes a mismatch of about a twelfth of its own size.
        cubic = state.repair.factor * abs(step @ (trial.hessian @ step - centre.hessian @ step))
        if mismatch > max(noise, cubic / 4):
            doubts.has_mismatch = True
        elif chord.signal > 1e4 * noise and mismatch < 1e-2 * chord.signal:
            doubts.has_mismatch = False
        if mismatch > max(noise, cubic, abs(chord.bend)):
            doubts.contradictions += 1
        elif mismatch < 0.1 * abs(chord.bend):
            doubts.contradictions = max(doubts.contradictions - 1, 0)
        if step.any() and (mismatch > noise or not doubts.has_mismatch):
            state.direction = -step if is_accepted else step
        doubts.has_unchecked_slope = bool(((step == 0) & self._movable).any())

    def begin_audit(self) -> Array:
        """A doubted step is probed first. Blocked slopes could hide its error, so they wait."""
        state, doubts, centre = self.state, self.doubts, self.state.centre
        blocked = self.box.blocks(centre.point, centre.gradient)
        direction = np.where(blocked, 0, state.direction)
        if (doubts.has_mismatch or self.is_urgent) and direction.any():
            doubts.has_unchecked_slope = doubts.has_unchecked_slope or bool(blocked.any())
        else:
            direction, doubts.has_unchecked_slope = self._moving_all(blocked), False
        state.direction, doubts.has_mismatch, doubts.contradictions = direction, False, 0
        slope = abs(centre.gradient @ direction)
        bend = state.repair.factor * abs(direction @ centre.hessian @ direction)
        change = 4 * state.audit.clear_change(state.limits)
        lengths = np.array([change / slope, np.sqrt(change / bend), _LONGEST_PROBE])
        state.audit.begin(float(np.nanmin(lengths)))
        return self._probe()

    def hear_probe(self, probe: Sample | None, gtol: float) -> Array | Ending | None:
        """The next probe, the fault that was found, or None if there is no fault."""
        state, centre = self.state, self.state.centre
        excused = 0.0
        if probe and self.box.steepest(centre.point, centre.gradient) <= gtol:
            excused = gtol * float(abs(centre.step_to(probe)).max())
        chord = centre.chord_to(probe) if probe else TOO_FAR
        wobble = wobble_of(centre.gradient, probe.gradient, state.direction) if probe else 0.0
        if fault := state.audit.hear(chord, state.limits, excused, wobble):
            return fault
        return self._probe() if state.audit.stage else None

    def _probe(self) -> Array:
        state = self.state
        length = 0 if state.audit.stage == Stage.REPEAT else state.audit.length
        return self.box.clip(state.centre.point + length * state.direction)

    def _moving_all(self, blocked: Array) -> Array:
        """It leads downhill for a free parameter, and into the box for a blocked one."""
        signs = np.where((self.state.centre.gradient > 0) == blocked, 1, -1)
        # Unequal shares keep the errors of two parameters from cancelling.
        shares = (2 + np.cos(np.arange(len(signs)))) * self._movable
        direction: Array = signs * shares / without_zeros(self.state.scale)
        return direction

    @property
    def _movable(self) -> Array:
        """A parameter with neither slope nor curvature is one that the caller holds still."""
        centre = self.state.centre
        is_frozen = (centre.gradient == 0) & (centre.stiffness == 0)
        movable: Array = (self.box.low < self.box.high) & ~is_frozen
        return movable
