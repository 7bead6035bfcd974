"""The solver behind `lbfgs`."""

import numpy as np

from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Evaluation, Memory, Move, Solver, Tolerances
from gradwire_service.optim.solvers import descent_state
from gradwire_service.optim.solvers.descent import Descent
from gradwire_service.optim.solvers.descent_state import State
from gradwire_service.optim.solvers.directions import MOST_FOR_MATRIX

_FEWEST_PAIRS, _MOST_PAIRS = 10, 100
_CHEAP_ENTRIES = 1_000_000  # Pairs times parameters. A step then takes some milliseconds.
_WORKING_VECTORS, _WORKING_MATRICES = 12, 6  # In float64.
_BYTES_OF_BUFFERS, _BYTES_OF_NAMING_A_PAIR = 1 << 17, 1 << 10


class QuasiNewton(Solver):
    """`history_size` caps the pairs that are kept. None keeps as many as is cheap for the size."""

    def __init__(self, history_size: int | None = None) -> None:
        self.history_size = history_size

    def _most_pairs(self, size: int) -> int:
        cheap = _CHEAP_ENTRIES // max(size, 1)
        return self.history_size or min(max(cheap, _FEWEST_PAIRS), _MOST_PAIRS)

    @np.errstate(all="ignore")
    def advance(self, memory: Memory, found: Evaluation, box: Box, wanted: Tolerances) -> Move:
        most_pairs = self._most_pairs(len(found.point))
        if memory and not found.is_start:
            state = State.read(memory)
            to = Descent(state, box, wanted, most_pairs).hear(found)
        else:
            assert found.loss is not None
            assert found.gradient is not None
            pairs = descent_state.read_pairs(memory)
            state = State.first(found.point, found.loss, found.gradient, pairs)
            state.keep_pairs(most_pairs)
            to = Descent(state, box, wanted, most_pairs).new_search()
        return Move(state.memory(), to)

    def fits(self, memory: Memory, size: int) -> bool:
        return not memory or descent_state.is_readable(memory, size)

    def held_bytes(self, size: int, itemsize: int) -> int:
        vectors = 2 * self._most_pairs(size) + len(descent_state.VECTORS)
        return vectors * size * itemsize + 8 * descent_state.NUMBER_COUNT

    def working_bytes(self, size: int, itemsize: int) -> int:
        matrix = size * size if size <= MOST_FOR_MATRIX else 0
        overhead = _BYTES_OF_BUFFERS + _BYTES_OF_NAMING_A_PAIR * self._most_pairs(size)
        return 8 * (_WORKING_VECTORS * size + _WORKING_MATRICES * matrix) + overhead
