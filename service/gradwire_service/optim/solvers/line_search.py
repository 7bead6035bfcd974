"""A search for a step that meets the weak Wolfe conditions, one evaluation at a time.

Its origin moves up to each trial that lowers the loss enough, so no gain is thrown away.
"""

import math
from dataclasses import dataclass

from gradwire_service.optim.solvers.chord import Chord

_SUFFICIENT_DECREASE = 1e-4
_SUFFICIENT_FLATTENING = 0.9
_MOST_REJECTIONS, _MOST_HIDDEN_REJECTIONS = 30, 3


@dataclass
class LineSearch:
    """Lengths are multiples of the direction, from the origin."""

    length: float = 1.0
    """That of the trial which is being evaluated."""
    too_long: float = math.inf
    """That of the shortest trial which was rejected."""
    steep_slope: float = 0.0
    """A slope below this calls for a longer step."""
    advances: float = 0
    rejections: float = 0

    def lowers(self, chord: Chord, noise: float) -> bool:
        """Armijo's condition. Where noise hides the change, the slopes stand in for the loss."""
        if not chord.is_finite or chord.first_slope >= 0:
            return False
        enough = _SUFFICIENT_DECREASE * chord.first_slope
        if -chord.first_slope <= noise and chord.rise <= noise:
            return chord.rise - chord.mismatch <= enough
        return chord.rise <= enough

    def go_further(self, chord: Chord) -> bool:
        """Follows a trial that lowered the loss. False if that trial ends the search."""
        if not self.advances:
            self.steep_slope = _SUFFICIENT_FLATTENING * chord.first_slope / self.length
        self.advances += 1
        if chord.last_slope / self.length >= self.steep_slope:
            return False
        if self.rejections and self.advances > 2:
            return False
        self.too_long -= self.length
        growth = min(max(chord.lowest() - 1, 1), 4 ** min(self.advances, 8))
        self.length = min(self.length * growth, self.too_long / 2)
        return True

    def back_off(self, chord: Chord, noise: float) -> bool:
        """Follows a trial that was rejected. False if no shorter one is worth trying."""
        self.rejections += 1
        self.too_long = self.length
        least = 0.1 ** min(self.rejections, 8)
        is_hidden = chord.is_finite and max(chord.signal, abs(chord.rise)) <= noise
        if not chord.is_finite:
            self.length *= 2 * least
        elif chord.first_slope >= 0:
            self.length *= 0.1
        else:
            if abs(chord.mismatch) <= noise:
                chord = chord._replace(rise=chord.rise - chord.mismatch)
            self.length *= min(max(least, _interpolated(chord)), 0.5)
        return self.rejections < (_MOST_HIDDEN_REJECTIONS if is_hidden else _MOST_REJECTIONS)


def _interpolated(chord: Chord) -> float:
    """The cubic's minimum, drawn towards the parabola's if a steep wall makes that one nearer.

    Moré and Thuente 1994, "Line search algorithms with guaranteed sufficient decrease".
    """
    cubic = chord.lowest()
    above_tangent = chord.rise - chord.first_slope
    parabola = -chord.first_slope / (2 * above_tangent) if above_tangent > 0 else math.inf
    return min(cubic, (cubic + parabola) / 2)
