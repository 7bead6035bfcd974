"""What `minimize` returns, and gives its callback."""

from dataclasses import dataclass
from enum import IntEnum

from gradwire.trees import Tree


class Status(IntEnum):
    """With the numbers of SciPy's L-BFGS-B."""

    RUNNING = -1
    CONVERGED = 0
    OUT_OF_STEPS = 1
    GAVE_UP = 2
    STOPPED = 99


@dataclass(frozen=True)
class MinimizeResult:
    """A point that `fun` has evaluated. The fields have the names of SciPy's."""

    x: Tree
    fun: float
    """The loss at `x`."""
    jac: Tree
    """The gradient at `x`."""
    nit: int
    """How many steps the run has taken. Each led to one evaluation of the gradient."""
    success: bool = False
    message: str = "Still running."
    status: int = Status.RUNNING.value
    nfev: int = 0
    """How often `fun` was called, for finite differences too."""
    njev: int = 0
