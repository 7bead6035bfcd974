"""What `lbfgs` remembers between evaluations, and how that is laid out in flat arrays."""

from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.solver import Memory
from gradwire_service.optim.solvers.audit import Audit
from gradwire_service.optim.solvers.curvature import Pair
from gradwire_service.optim.solvers.line_search import LineSearch


@dataclass
class Progress:
    loss: float
    """That of the search's origin."""
    first_loss: float
    first_size: float
    """The largest parameter at the start, or 1 if that is more."""
    first_gain: float = 0.0
    """What the first step was expected to gain."""
    longest_step: float = 0.0
    marked_loss: float = 0.0
    """The loss after the last gain that stood out from the noise."""
    idle_steps: float = 0
    """Evaluations since then."""
    has_restarted: float = False
    """Whether the curvature has been dropped since then."""
    is_doubtful: float = False
    """Whether the slopes failed to explain the last change that the loss could show."""
    contradictions: float = 0
    met_wall: float = False
    """Whether a trial of the last search was not finite."""
    is_stalled: float = False


_RECORDS = (Progress, LineSearch, Audit)
_VECTORS = ("point", "gradient", "direction")
NUMBER_COUNT = sum(len(fields(record)) for record in _RECORDS)


@dataclass
class State:
    point: Array
    """The search's origin."""
    gradient: Array
    direction: Array
    pairs: list[Pair]
    """The oldest is first."""
    progress: Progress
    search: LineSearch = field(default_factory=LineSearch)
    audit: Audit = field(default_factory=Audit)

    @classmethod
    def read(cls, memory: Memory) -> Self:
        numbers = iter(memory["numbers"].tolist())
        progress, search, audit = ([next(numbers) for _ in fields(each)] for each in _RECORDS)
        point, gradient, direction = (memory[name] for name in _VECTORS)
        records = Progress(*progress), LineSearch(*search), Audit(*audit)
        return cls(point, gradient, direction, read_pairs(memory), *records)

    def memory(self) -> Memory:
        records = self.progress, self.search, self.audit
        numbers = [number for record in records for number in vars(record).values()]
        memory = {name: getattr(self, name) for name in _VECTORS}
        for index, pair in enumerate(self.pairs):
            memory[f"step{index}"], memory[f"change{index}"] = pair
        return memory | {"numbers": np.array(numbers, np.float64)}


def read_pairs(memory: Memory) -> list[Pair]:
    return [Pair(memory[f"step{i}"], memory[f"change{i}"]) for i in range(_pair_count(memory))]


def is_readable(memory: Memory, size: int) -> bool:
    shapes = dict.fromkeys(_VECTORS, (size,)) | {"numbers": (NUMBER_COUNT,)}
    for index in range(_pair_count(memory)):
        shapes[f"step{index}"] = shapes[f"change{index}"] = (size,)
    return shapes == {name: array.shape for name, array in memory.items()}


def _pair_count(memory: Memory) -> int:
    return (len(memory) - len(_VECTORS) - 1) // 2
