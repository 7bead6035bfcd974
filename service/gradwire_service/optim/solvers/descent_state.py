"""What `lbfgs` remembers between evaluations, and how that is laid out in flat arrays.

| Name | Holds |
|---|---|
| `numbers` | The fields of `Progress`, `Scaling`, `LineSearch` and `Audit`, in order, in float64 |
| `point`, `gradient` | The origin of the line search |
| `lowest_point`, `lowest_gradient` | The evaluation with the lowest loss, often the same arrays |
| `direction` | The line of the search, or of the audit |
| `step7`, `change7`, ... | The pairs. Each keeps its number, so a move records only the newest |

This is a stored format: sessions that were saved with it must go on.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from gradwire.protocol.layout import Array
from gradwire_service.optim.solver import Memory
from gradwire_service.optim.solvers.audit import Audit
from gradwire_service.optim.solvers.curvature import Pair
from gradwire_service.optim.solvers.line_search import LineSearch
from gradwire_service.optim.solvers.scaling import Scaling


@dataclass
class Progress:
    loss: float
    """That of the search's origin."""
    lowest_loss: float
    first_loss: float
    marked_loss: float
    """The loss after the last gain that stood out from the noise."""
    first_size: float
    """The largest parameter at the start, or 1 if that is more."""
    first_gain: float = 0.0
    """What the first step was expected to gain."""
    restart_loss: float = math.inf
    """The loss when the curvature was last dropped."""
    term_size: float = 0.0
    """x·D·x, a guess at the size of the terms that the loss is added up from."""
    idle_steps: float = 0
    """Evaluations since the loss was marked."""
    contradictions: float = 0
    """Recent steps whose change in loss the slopes could not explain."""
    walls: float = 0
    """Very near trials that were not finite, since a search last gained with no rejection."""
    is_final_audit: float = False
    """Whether the run converges if the audit finds no fault."""


_RECORDS = (Progress, Scaling, LineSearch, Audit)
VECTORS = ("point", "gradient", "lowest_point", "lowest_gradient", "direction")
NUMBER_COUNT = sum(len(fields(record)) for record in _RECORDS)


@dataclass
class State:
    point: Array
    gradient: Array
    lowest_point: Array
    lowest_gradient: Array
    direction: Array
    pairs: dict[int, Pair]
    """By number, with the oldest first."""
    progress: Progress
    scaling: Scaling = field(default_factory=Scaling)
    search: LineSearch = field(default_factory=LineSearch)
    audit: Audit = field(default_factory=Audit)

    @classmethod
    def first(cls, point: Array, loss: float, gradient: Array, pairs: dict[int, Pair]) -> Self:
        progress = Progress(loss, loss, loss, loss, float(abs(point).max(initial=1)))
        return cls(point, gradient, point, gradient, gradient, pairs, progress)

    @classmethod
    def read(cls, memory: Memory) -> Self:
        numbers = iter(memory["numbers"].tolist())
        parts: list[Any] = [*(memory[name] for name in VECTORS), read_pairs(memory)]
        parts += [record(*(next(numbers) for _ in fields(record))) for record in _RECORDS]
        return cls(*parts)

    def memory(self) -> Memory:
        records = self.progress, self.scaling, self.search, self.audit
        numbers = [number for record in records for number in vars(record).values()]
        memory = {name: getattr(self, name) for name in VECTORS}
        for number, pair in self.pairs.items():
            memory[f"step{number}"], memory[f"change{number}"] = pair
        return memory | {"numbers": np.array(numbers, np.float64)}

    def keep_pairs(self, count: int) -> None:
        self.pairs = dict(list(self.pairs.items())[-count:])

    def add_pair(self, pair: Pair) -> None:
        self.pairs[max(self.pairs, default=0) + 1] = pair


def read_pairs(memory: Memory) -> dict[int, Pair]:
    return {n: Pair(memory[f"step{n}"], memory[f"change{n}"]) for n in _pair_numbers(memory)}


def is_readable(memory: Memory, size: int) -> bool:
    shapes = dict.fromkeys(VECTORS, (size,)) | {"numbers": (NUMBER_COUNT,)}
    for number in _pair_numbers(memory):
        shapes[f"step{number}"] = shapes[f"change{number}"] = (size,)
    if shapes != {name: array.shape for name, array in memory.items()}:
        return False
    search = State.read(memory).search
    is_in_range = search.length > 0 and min(search.advances, search.rejections) >= 0
    return is_in_range and not np.isnan(memory["numbers"]).any()


def _pair_numbers(memory: Memory) -> list[int]:
    endings = (name.removeprefix("step") for name in memory)
    return sorted(int(ending) for ending in endings if ending.isdecimal() and len(ending) < 20)
