"""The solver behind `newton` when its steps carry a loss."""

import numpy as np

from gradwire_service.optim.box import Box
from gradwire_service.optim.solver import Ending, Evaluation, Memory, Move, Solver, Tolerances
from gradwire_service.optim.solvers.hessian_repair import MOST_SECANTS
from gradwire_service.optim.solvers.trust_run import Run
from gradwire_service.optim.solvers.trust_state import (
    NUMBER_COUNT,
    VECTORS,
    Sample,
    State,
    is_readable,
)

_WORKING_MATRICES = 4  # The repaired Hessian, its free block, and LAPACK's copy and result.
_WORKING_VECTORS = 128
_UNSOLVABLE = Ending.surrender(
    "the hessian or gradient is too large or small to solve: rescale it."
)


class TrustRegion(Solver):
    """Newton's method with safeguards, for exact, Gauss-Newton or otherwise rough Hessians.

    `trust_steps` chooses the points, `trust_checks` looks for noise and wrong gradients, and
    `trust_run` decides when and why to stop.
    """

    @np.errstate(all="ignore")  # A step that overflows is a failed step, and no error.
    def advance(self, memory: Memory, found: Evaluation, box: Box, wanted: Tolerances) -> Move:
        sample = Sample.of(found)
        is_start = found.is_start or not memory
        state = State.starting_at(sample) if sample and is_start else State.read(memory)
        run = Run(state, found.point, box, wanted)
        try:
            to = run.start() if is_start else run.hear(sample)
        except np.linalg.LinAlgError:
            to = _UNSOLVABLE
        if not (isinstance(to, Ending) or np.isfinite(to.astype(found.point.dtype)).all()):
            to = _UNSOLVABLE
        return Move(state.memory(), to)

    def fits(self, memory: Memory, size: int) -> bool:
        return not memory or is_readable(memory, size)

    def held_bytes(self, size: int, itemsize: int) -> int:
        return 8 * (size**2 + (len(VECTORS) + 2 * MOST_SECANTS) * size + NUMBER_COUNT)

    def working_bytes(self, size: int, itemsize: int) -> int:
        return 8 * (_WORKING_MATRICES * size**2 + _WORKING_VECTORS * size)
