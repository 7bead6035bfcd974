"""A search for a step that meets the weak Wolfe conditions, one evaluation at a time.

Its origin moves up to each trial that lowers the loss enough, so it is always the best point.
"""

import math
from dataclasses import dataclass

from gradwire_service.optim.solvers.chord import Chord

_SUFFICIENT_DECREASE = 1e-4
_SUFFICIENT_FLATTENING = 0.9
_MOST_REJECTIONS = 30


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
        growth = min(max(chord.lowest() - 1, 1), 4**self.advances)
        self.length = min(self.length * growth, self.too_long / 2)
        return True

    def back_off(self, chord: Chord, noise: float) -> bool:
        """Follows a trial that was rejected. False if no shorter one is worth trying."""
        self.rejections += 1
        self.too_long = self.length
        least = 0.1 ** min(self.rejections, 8)
        if not chord.is_finite:
            self.length *= 2 * least
        elif chord.first_slope >= 0:
            self.length *= 0.1
        else:
            self.length *= min(max(chord.lowest(), least), 0.5)
        is_hidden = chord.is_finite and max(chord.signal, chord.rise) <= noise
        return self.rejections < _MOST_REJECTIONS and not is_hidden
