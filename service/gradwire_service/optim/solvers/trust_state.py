"""What `newton` remembers between evaluations, and how that is laid out in flat arrays."""

import math
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Self

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.solver import Evaluation, Memory
from gradwire_service.optim.solvers.audit import Audit
from gradwire_service.optim.solvers.chord import Chord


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
    factor: float = 1.0
    """What the caller's Hessians have to be multiplied by to match its gradients."""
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
    is_doubtful: float = False
    """Whether the slopes failed to explain the last change that the loss could show."""
    contradictions: float = 0
    met_wall: float = False
    """Whether a trial since the last mark was not finite."""
    has_rescaled: float = False
    is_returning: float = False
    """Whether the point being evaluated is the lowest one, again."""


_RECORDS = (Region, Progress, Audit)
VECTORS = ("point", "gradient", "scale", "direction", "lowest_point")
NUMBER_COUNT = 1 + sum(len(fields(record)) for record in _RECORDS)


@dataclass
class State:
    centre: Sample
    scale: Array
    """Each parameter's weight in the length of a step, or 0 while nothing is known of it."""
    direction: Array
    """The line from the centre that an audit probes."""
    lowest_point: Array
    progress: Progress
    region: Region = field(default_factory=Region)
    audit: Audit = field(default_factory=Audit)

    @classmethod
    def starting_at(cls, start: Sample) -> Self:
        zeros = np.zeros(len(start.point))
        return cls(start, zeros, zeros, start.point, Progress(start.loss, start.loss, start.loss))

    @classmethod
    def read(cls, memory: Memory) -> Self:
        numbers = iter(memory["numbers"].tolist())
        point, gradient, scale, direction, lowest_point = (memory[name] for name in VECTORS)
        centre = Sample(point, next(numbers), gradient, memory["hessian"])
        region, progress, audit = ([next(numbers) for _ in fields(each)] for each in _RECORDS)
        records = Progress(*progress), Region(*region), Audit(*audit)
        return cls(centre, scale, direction, lowest_point, *records)

    def memory(self) -> Memory:
        point, loss, gradient, hessian = self.centre
        vectors = point, gradient, self.scale, self.direction, self.lowest_point
        records = self.region, self.progress, self.audit
        numbers = [loss, *(number for record in records for number in vars(record).values())]
        memory = dict(zip(VECTORS, vectors, strict=True))
        return memory | {"hessian": hessian, "numbers": np.array(numbers, np.float64)}


def is_readable(memory: Memory, size: int) -> bool:
    shapes = dict.fromkeys(VECTORS, (size,)) | {"hessian": (size**2,), "numbers": (NUMBER_COUNT,)}
    has_shapes = shapes == {name: array.shape for name, array in memory.items()}
    return has_shapes and memory["hessian"].dtype == np.float64
