"""What `newton` remembers between evaluations, and how that is laid out in flat arrays.

The layout is stored, so a change to it or to a record's fields is a change of format:

    point, gradient, hessian    At the centre, which is the last point that was accepted
    scale, direction            See `State`
    lowest_point                The point of the lowest loss, accepted or not
    secants                     See `Repair`. It is left out while there are none
    numbers                     The centre's loss, the repair's factor, and each record's fields
"""

import math
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.solver import Evaluation, Memory
from gradwire_service.optim.solvers.audit import Audit, Limits
from gradwire_service.optim.solvers.chord import Chord
from gradwire_service.optim.solvers.hessian_repair import MOST_SECANTS, Repair

EPSILON = float(np.finfo(float).eps)


class Sample(NamedTuple):
    """An evaluation in which all is finite."""

    point: Array
    loss: float
    gradient: Array
    flat_hessian: Array

    @classmethod
    def of(cls, found: Evaluation) -> Self | None:
        if found.loss is None or found.gradient is None or found.hessian is None:
            return None
        return cls(found.point, found.loss, found.gradient, found.hessian.ravel())

    @property
    def hessian(self) -> Array:
        return self.flat_hessian.reshape(len(self.point), len(self.point))

    @property
    def stiffness(self) -> Array:
        """The roots of the Hessian's diagonal. In a fit, the norms of the Jacobian's columns."""
        roots: Array = np.sqrt(abs(self.hessian.diagonal()))
        return roots

    @property
    def rounding(self) -> float:
        """How far the loss may be off if each parameter is off by its last bit."""
        epsilon = float(np.finfo(self.point.dtype).eps)
        residual = epsilon * float(np.linalg.norm(self.stiffness * self.point))
        return 4 * epsilon * abs(self.loss) + residual * (math.sqrt(abs(self.loss)) + residual)

    def step_to(self, other: "Sample") -> Array:
        step: Array = other.point.astype(float) - self.point
        return step

    def chord_to(self, other: "Sample") -> Chord:
        step = self.step_to(other)
        slopes = float(self.gradient @ step), float(other.gradient @ step)
        return Chord(other.loss - self.loss, *slopes)


@dataclass
class Region:
    radius: float = math.inf
    length: float = 0.0
    """That of the last step from the centre."""
    promise: float = 0.0
    """What that step was to gain."""
    retreat: float = 0.0
    """The radius to come back to if that step and its corrections fail."""
    corrections: float = 0
    corrected_loss: float = 0.0
    """The loss that the last correction started from."""
    rejections: float = 0
    """The steps from this centre that have failed."""
    moves: float = 0

    @property
    def has_edge(self) -> bool:
        return self.radius < math.inf


@dataclass
class Progress:
    first_loss: float
    lowest_loss: float
    marked_loss: float
    """The loss after the last gain that stood out from the noise."""
    marked_slope: float = math.inf
    """The steepest slope since then, each time that it has halved."""
    idle_steps: float = 0
    """Evaluations since the last mark."""
    hidden_steps: float = 0
    """Those of them that promised less than the loss can show."""
    last_gain: float = math.inf
    met_wall: float = False
    """Whether a trial since the last mark was not finite."""
    has_rescaled: float = False
    is_returning: float = False
    """Whether the point being evaluated is the lowest one, again."""
    is_settling: float = False
    """Whether it is the centre, again, so that the run can end there."""


@dataclass
class Doubts:
    has_mismatch: float = False
    """Whether the slopes failed to explain the last change that the loss could show."""
    contradictions: float = 0
    """Gross mismatches, less the good matches that followed."""
    has_unchecked_slope: float = True
    """Whether the last step left a parameter still, so that the loss could not test its slope."""


_RECORDS = (Progress, Region, Doubts, Audit)
VECTORS = ("point", "gradient", "scale", "direction", "lowest_point")
NUMBER_COUNT = 2 + sum(len(fields(record)) for record in _RECORDS)


@dataclass
class State:
    centre: Sample
    scale: Array
    """Each parameter's weight in the length of a step, or 0 while nothing is known of it."""
    direction: Array
    """The line from the centre that an audit probes."""
    lowest_point: Array
    repair: Repair
    progress: Progress
    region: Region = field(default_factory=Region)
    doubts: Doubts = field(default_factory=Doubts)
    audit: Audit = field(default_factory=Audit)

    @property
    def noise(self) -> float:
        return max(self.centre.rounding, self.audit.noise)

    @property
    def gained(self) -> float:
        return self.progress.first_loss - self.centre.loss

    @property
    def vanishing_gain(self) -> float:
        """A loss that goes to 0 shows ever smaller gains, and there has to be an end to them."""
        return EPSILON**2 * min(self.gained, 1)

    @property
    def limits(self) -> Limits:
        rounding, loss = self.centre.rounding, abs(self.centre.loss)
        negligible = max(rounding, 1e-8 * min(loss, self.gained), 1e8 * self.vanishing_gain)
        return Limits(rounding, negligible, harmful=1e-4 * max(loss, min(self.gained, 1)))

    @classmethod
    def starting_at(cls, start: Sample) -> Self:
        size, progress = len(start.point), Progress(start.loss, start.loss, start.loss)
        return cls(
            start,
            np.zeros(size),
            np.zeros(size),
            start.point,
            Repair(1.0, np.empty((0, 2, size))),
            progress,
        )

    @classmethod
    def read(cls, memory: Memory) -> Self:
        numbers = iter(memory["numbers"].tolist())
        point, gradient, scale, direction, lowest_point = (memory[name] for name in VECTORS)
        centre = Sample(point, next(numbers), gradient, memory["hessian"])
        secants = memory.get("secants", np.empty(0)).reshape(-1, 2, len(point))
        repair = Repair(next(numbers), secants)
        records: list[Any] = [each(*islice(numbers, len(fields(each)))) for each in _RECORDS]
        return cls(centre, scale, direction, lowest_point, repair, *records)

    def memory(self) -> Memory:
        (point, loss, gradient, hessian), (factor, secants) = self.centre, self.repair
        records = self.progress, self.region, self.doubts, self.audit
        numbers = [loss, factor, *(each for record in records for each in vars(record).values())]
        memory = dict(
            zip(
                VECTORS,
                (point, gradient, self.scale, self.direction, self.lowest_point),
                strict=True,
            )
        )
        memory |= {"hessian": hessian, "numbers": np.array(numbers, np.float64)}
        return memory | {"secants": secants.ravel()} if secants.size else memory


def without_zeros(scale: Array) -> Array:
    """A parameter of which nothing is known is taken to be as stiff as the stiffest."""
    return np.where(scale, scale, scale.max() or 1)


def is_readable(memory: Memory, size: int) -> bool:
    shapes = {name: array.shape for name, array in memory.items()}
    secants = shapes.pop("secants", (0,))
    expected = dict.fromkeys(VECTORS, (size,)) | {"hessian": (size**2,), "numbers": (NUMBER_COUNT,)}
    has_secants = secants in [(2 * count * size,) for count in range(MOST_SECANTS + 1)]
    return shapes == expected and has_secants and memory["hessian"].dtype == np.float64
