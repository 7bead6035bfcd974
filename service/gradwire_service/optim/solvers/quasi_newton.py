"""The solver behind `lbfgs`."""

import numpy as np

from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Evaluation, Memory, Move, Solver, Tolerances
from gradwire_service.optim.solvers import descent_state
from gradwire_service.optim.solvers.descent import Descent
from gradwire_service.optim.solvers.descent_state import Progress, State


class QuasiNewton(Solver):
    """`history_size` caps the pairs that are kept. None keeps as many as is cheap for the size."""

    def __init__(self, history_size: int | None = None) -> None:
        self.history_size = history_size

    def _most_pairs(self, size: int) -> int:
        return self.history_size or min(max(1_000_000 // max(size, 1), 10), 40)

    @np.errstate(all="ignore")
    def advance(self, memory: Memory, found: Evaluation, box: Box, wanted: Tolerances) -> Move:
        most_pairs = self._most_pairs(len(found.point))
        if memory and not found.is_start:
            state = State.read(memory)
            to = Descent(state, box, wanted, most_pairs).hear(found)
        else:
            state = _first_state(found, memory)
            to = Descent(state, box, wanted, most_pairs).new_search()
        return Move(state.memory(), to)

    def fits(self, memory: Memory, size: int) -> bool:
        return not memory or descent_state.is_readable(memory, size)

    def held_bytes(self, size: int, itemsize: int) -> int:
        return (2 * self._most_pairs(size) + 3) * size * itemsize + 8 * descent_state.NUMBER_COUNT

    def working_bytes(self, size: int, itemsize: int) -> int:
        return (self._most_pairs(size) + 12) * size * itemsize


def _first_state(found: Evaluation, memory: Memory) -> State:
    point, loss, gradient = found.point, found.loss, found.gradient
    assert loss is not None
    assert gradient is not None
    progress = Progress(loss, loss, float(abs(point).max(initial=1)), marked_loss=loss)
    return State(point, gradient, gradient, descent_state.read_pairs(memory), progress)
