"""What a solver is: it is told the loss and gradient at one point, and names the next.

A solver is a pure function of its memory. The session records the arrays that each move adds to
that memory, so replay never runs a solver, and a solver may use BLAS and LAPACK freely.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from gradwire.protocol.layout import Array
from gradwire_service.optim.box import Box

Memory = Mapping[str, Array]
"""Flat arrays of float64 or float32, which never change. It is empty at first.

An array costs nothing to store if it is the same object as one in the earlier memory, under any
name, or as the evaluation's `point` or `gradient`.
"""


class Evaluation(NamedTuple):
    """What the caller found. The point and gradient are flat, and in the session's dtype."""

    point: Array
    """Where the last move led, once the caller had added its deltas. It is inside the box."""
    loss: float | None
    """None if the loss or a derivative is not finite. The point was then too far."""
    gradient: Array | None
    hessian: Array | None = None
    is_start: bool = False
    """Search from here, where all is finite. The earlier losses are void, but curvature may hold.

    This is so at the first step, and when a run goes on after it had ended.
    """


class Tolerances(NamedTuple):
    """With neither, a solver goes on until rounding hides all further gain."""

    gtol: float | None = None
    """A limit on `Box.steepest`."""
    ftol: float | None = None
    """A limit on what is left to gain, as a share of max(|loss|, 1)."""


class Ending(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    converged: bool
    reason: str

    @classmethod
    def convergence(cls, cause: str) -> "Ending":
        return cls(True, f"Converged: {cause}")

    @classmethod
    def surrender(cls, cause: str) -> "Ending":
        return cls(False, f"Gave up: {cause}")


class Move(NamedTuple):
    memory: Memory
    to: Array | Ending
    """The next point to evaluate. At an ending, the session goes to the best point of all."""


class Solver(ABC):
    """It holds only options."""

    @abstractmethod
    def advance(self, memory: Memory, found: Evaluation, box: Box, wanted: Tolerances) -> Move:
        """It claims convergence only if no point since the start had a clearly lower loss."""

    @abstractmethod
    def fits(self, memory: Memory, size: int) -> bool:
        """Whether `advance` can work with a memory that came from a checkpoint."""

    @abstractmethod
    def held_bytes(self, size: int, itemsize: int) -> int:
        """The most that its memory takes, for this many parameters of `itemsize` bytes."""

    @abstractmethod
    def working_bytes(self, size: int, itemsize: int) -> int:
        """The most that `advance` takes besides."""
