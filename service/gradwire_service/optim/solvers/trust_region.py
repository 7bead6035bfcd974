"""The solver behind `newton` when its steps carry a loss."""

import numpy as np

from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Evaluation, Memory, Move, Solver, Tolerances
from gradwire_service.optim.solvers.trust_run import Run
from gradwire_service.optim.solvers.trust_state import (
    NUMBER_COUNT,
    VECTORS,
    Sample,
    State,
    is_readable,
)

_WORKING_MATRICES = 4  # The scaled Hessian, its free block, and what LAPACK copies and returns.
_WORKING_VECTORS = 64


class TrustRegion(Solver):
    """Newton's method with safeguards, for exact, Gauss-Newton or otherwise rough Hessians.

    `trust_steps` chooses the points, and `trust_run` decides when and why to stop.
    """

    @np.errstate(all="ignore")  # A step that overflows is a failed step, and no error.
    def advance(self, memory: Memory, found: Evaluation, box: Box, wanted: Tolerances) -> Move:
        sample = Sample.of(found)
        if sample and (found.is_start or not memory):
            state = State.starting_at(sample)
            to = Run(state, box, wanted).start()
        else:
            state = State.read(memory)
            to = Run(state, box, wanted).hear(sample)
        return Move(state.memory(), to)

    def fits(self, memory: Memory, size: int) -> bool:
        return not memory or is_readable(memory, size)

    def held_bytes(self, size: int, itemsize: int) -> int:
        return 8 * (size**2 + len(VECTORS) * size + NUMBER_COUNT)

    def working_bytes(self, size: int, itemsize: int) -> int:
        return 8 * (_WORKING_MATRICES * size**2 + _WORKING_VECTORS * size)
