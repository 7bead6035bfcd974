"""What two evaluations say about the straight line between them."""

import math
from typing import NamedTuple


class Chord(NamedTuple):
    """The slopes are dot products with the whole step, so all three are in the loss's units."""

    rise: float
    first_slope: float
    last_slope: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.mismatch)

    @property
    def bend(self) -> float:
        return self.last_slope - self.first_slope

    @property
    def mismatch(self) -> float:
        """The part of the rise that the slopes do not explain. It is 0 on a parabola."""
        return self.rise - (self.first_slope + self.last_slope) / 2

    @property
    def signal(self) -> float:
        """The size of the change that the slopes promise."""
        return max(abs(self.first_slope), abs(self.last_slope))

    def lowest(self) -> float:
        """Where the cubic through both ends has its minimum, in steps. Infinity if it has none."""
        unit = -self.first_slope
        cubic = -2 * self.mismatch / unit
        square = self.rise / unit + 1 - cubic
        discriminant = square * square + 3 * cubic
        if discriminant >= 0 and (divisor := square + math.sqrt(discriminant)) > 0:
            return 1 / divisor
        return math.inf


TOO_FAR = Chord(math.nan, math.nan, math.nan)
