"""Probes that tell a wrong gradient and a noisy loss from rounding.

A probe is a step just long enough for the loss to show it. If the slopes do not explain the change,
a step a quarter as long tells why. The mismatch of a wrong gradient is then a quarter as large,
that of a sharply curved loss is far smaller, and that of noise is about the same.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from gradwire_service.optim.solver import Ending
from gradwire_service.optim.solvers import endings
from gradwire_service.optim.solvers.chord import Chord

_CLEAR = 100
"""A change is clear if it is this many times the noise."""
_MOST_PROBES = 16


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
    noise: float = 0.0
    """The jumps that have been found in the loss."""

    def begin(self, length: float) -> None:
        self.stage, self.length, self.probes = Stage.PROBE, length, 0

    def hear(self, chord: Chord, limits: Limits, excused: float) -> Ending | None:
        """Takes the result of a probe. The stage is IDLE once the audit has found no fault.

        `excused` is the mismatch that an error within gtol would cause.
        """
        self.probes += 1
        if self.stage == Stage.REPEAT:
            if not abs(chord.rise) <= 16 * limits.rounding:
                return endings.NOISY_LOSS
            self.stage = Stage.IDLE if self.is_explained else Stage.QUARTER
            self.length /= 4
        elif self.probes > _MOST_PROBES:
            self.stage = Stage.IDLE
        elif not chord.is_finite:
            self.stage, self.length = Stage.PROBE, self.length / 30
        elif self.stage == Stage.PROBE:
            self._hear_probe(chord, limits, excused)
        else:
            return self._hear_quarter(chord, limits)
        return None

    def _hear_probe(self, chord: Chord, limits: Limits, excused: float) -> None:
        clear = _CLEAR * max(self.noise, limits.negligible)
        size = max(chord.signal, abs(chord.rise))
        if size < clear:
            self.length *= min(2 * math.sqrt(clear / size), 1e4) if size else 1e4
            return
        self.mismatch = chord.mismatch
        self.is_explained = abs(chord.mismatch) <= max(0.01 * chord.signal, excused)
        is_exact = abs(chord.mismatch) <= max(limits.rounding, excused)
        self.stage = Stage.IDLE if is_exact else Stage.REPEAT

    def _hear_quarter(self, chord: Chord, limits: Limits) -> Ending | None:
        share = chord.mismatch / self.mismatch
        if abs(share - 0.25) < 0.05:
            if chord.rise or abs(self.mismatch) > limits.harmful:
                return endings.WRONG_GRADIENT
        elif abs(share) < 0.2:
            self.mismatch = chord.mismatch
            self.length /= 4
            if abs(chord.mismatch) <= 4 * max(self.noise, limits.negligible):
                self.stage = Stage.IDLE
            return None
        self.noise = max(self.noise, abs(chord.mismatch), abs(self.mismatch))
        if self.noise > limits.harmful:
            return endings.NOISY_LOSS
        self.stage, self.length = Stage.PROBE, self.length * 40
        return None
