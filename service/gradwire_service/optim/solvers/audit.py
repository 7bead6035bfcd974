"""Probes that tell a wrong gradient and a noisy loss from rounding.

A probe is a step just long enough for the loss to show it. If the slopes do not explain the change,
steps that are each a quarter as long tell why. The mismatch of a wrong gradient falls to a quarter
each time, or to a sixteenth if only its scale is wrong and the probes start from a minimum. That of
a sharply curved loss falls faster, and that of noise stays about the same.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from gradwire.protocol.layout import Array
from gradwire_service.optim.solver import Ending
from gradwire_service.optim.solvers import endings
from gradwire_service.optim.solvers.chord import Chord
from gradwire_service.optim.solvers.curvature import dot

_CLEAR = 100
"""A change is clear if it is this many times the noise."""
_MOST_PROBES = 24
_JUMPS_OF_NOISE = 4
_WRONG_SHARES = (1 / 4, 1 / 16)


class Stage(IntEnum):
    IDLE = 0
    PROBE = 1
    REPEAT = 2
    QUARTER = 3


class Limits(NamedTuple):
    """Sizes of changes in the loss."""

    rounding: float
    negligible: float
    """A gain that nobody would miss."""
    harmful: float
    """Jumps of this size are more than rounding, even if they repeat."""


@dataclass
class Audit:
    stage: float = Stage.IDLE
    length: float = 1.0
    """That of the next probe, as a multiple of the direction."""
    probes: float = 0
    mismatch: float = 0.0
    """That of the last probe of full length."""
    is_explained: float = False
    suspected_share: float = 0.0
    """What the last quartering left of the mismatch, if a wrong gradient would leave as much."""
    jumps: float = 0
    """Quarterings that left a harmful mismatch about as large. A cliff nearby can cause a few."""
    noise: float = 0.0
    """The jumps that have been found in the loss."""

    def begin(self, length: float) -> None:
        self.stage, self.length, self.probes, self.jumps = Stage.PROBE, length, 0, 0

    def clear_change(self, limits: Limits) -> float:
        """The least change in the loss that a probe must cause."""
        return _CLEAR * max(self.noise, limits.negligible)

    def hear(self, chord: Chord, limits: Limits, excused: float, wobble: float) -> Ending | None:
        """Takes the result of a probe. The stage is IDLE once the audit has found no fault.

        `excused` is the mismatch that an error within gtol would cause. `wobble` compares the
        probe's gradient with the origin's, and in a repeat they should be the same.
        """
        self.probes += 1
        if self.stage == Stage.REPEAT:
            if not abs(chord.rise) <= 16 * limits.rounding:
                return endings.NOISY_LOSS
            if wobble * self.length > limits.negligible:
                return endings.NOISY_GRADIENT
            self.stage = Stage.IDLE if self.is_explained else Stage.QUARTER
            self.length /= 4
        elif self.probes > _MOST_PROBES:
            self.stage = Stage.IDLE
            return endings.NOISY_LOSS if self.jumps and self.noise else None
        elif not chord.is_finite:
            self.stage, self.length = Stage.PROBE, self.length / 30
        elif self.stage == Stage.PROBE:
            self._hear_probe(chord, limits, excused)
        else:
            return self._hear_quarter(chord, limits)
        return None

    def _hear_probe(self, chord: Chord, limits: Limits, excused: float) -> None:
        clear = self.clear_change(limits)
        size = max(chord.signal, abs(chord.rise))
        if size < clear:
            self.length *= min(2 * math.sqrt(clear / size), 1e4) if size else 1e4
            return
        self.mismatch, self.suspected_share = chord.mismatch, 0
        self.is_explained = abs(chord.mismatch) <= max(0.01 * chord.signal, excused)
        is_exact = abs(chord.mismatch) <= max(limits.rounding, excused)
        self.stage = Stage.IDLE if is_exact else Stage.REPEAT

    def _hear_quarter(self, chord: Chord, limits: Limits) -> Ending | None:
        share = chord.mismatch / self.mismatch if self.mismatch else math.inf
        suspected = next((each for each in _WRONG_SHARES if abs(share / each - 1) < 0.2), 0)
        # A loss that does not change at all may only be coarsely rounded.
        is_stuck = not chord.rise and abs(self.mismatch) <= limits.harmful
        if suspected and suspected == self.suspected_share and not is_stuck:
            return endings.WRONG_GRADIENT if chord.rise else endings.COARSE_LOSS
        if abs(share) >= 0.3 or is_stuck:
            jump = max(abs(chord.mismatch), abs(self.mismatch))
            if jump <= limits.harmful:
                self.noise = max(self.noise, jump)
                self.stage, self.length = Stage.PROBE, self.length * 40
                return None
            self.jumps += 1
            if self.jumps >= _JUMPS_OF_NOISE:
                return endings.NOISY_LOSS
        self.mismatch, self.suspected_share = chord.mismatch, suspected
        self.length /= 4
        tolerated = limits.rounding if suspected else limits.negligible
        if abs(chord.mismatch) <= 4 * max(self.noise, tolerated):
            self.stage = Stage.IDLE
        return None


def wobble_of(first: Array, second: Array, direction: Array) -> float:
    """The most by which two gradients can disagree on the change along this direction."""
    return dot(abs(second - first), abs(direction))
