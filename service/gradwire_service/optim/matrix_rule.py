"""The base classes for rules that work on whole tensors."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

from gradwire.protocol.layout import Array, Indices, Shape
from gradwire_service.optim.rule import Floats, Rule

ROOM = "room"
"""In a session with bounds, an extra for `solve`: rows of the least and the greatest deltas."""


class Draft(NamedTuple):
    """One tensor's results from `update`, which `refine` or `solve` turns into its delta."""

    rule: "MatrixRule"
    lr: float
    step: int  # Counts this tensor's updates, from 1.
    values: Array  # In the tensor's shape. The only array here that a rule may write.
    params: Array
    summaries: dict[str, Array]  # The old ones in `summarise`, and the new ones after it.
    tensor: int  # Its index in the layout.
    offset: int  # Where it starts in the flat layout.


class DraftTable(NamedTuple):
    """Some tensors of an update, with an entry for each in every column."""

    tensors: Indices
    parts: Indices  # Indexes `Drafts.rules` and `Drafts.rates`.
    starts: Indices  # In `Drafts.packed`.
    rows: Indices  # As in `Stack`.
    columns: Indices


class Drafts:
    """What `solve` is given. Iterate over it, or use `table` to spend no Python on each tensor."""

    def __init__(
        self,
        table: DraftTable,
        packed: Array,
        rules: Sequence[Rule],
        rates: Array,
        make: Callable[[int], Draft],
    ) -> None:
        self.table, self.packed, self.rules, self.rates = table, packed, rules, rates
        self._make = make

    def __len__(self) -> int:
        return len(self.table.tensors)

    def __getitem__(self, index: int) -> Draft:
        return self._each[index]

    def __iter__(self) -> Iterator[Draft]:
        return iter(self._each)

    @cached_property
    def _each(self) -> list[Draft]:
        return [self._make(index) for index in range(len(self))]


class Stack(NamedTuple):
    """A shape, seen as a stack of matrices over its last two axes. A vector is one row."""

    rank: int
    matrices: int
    rows: int
    columns: int

    @classmethod
    def of(cls, shape: Shape) -> Self:
        *leading, rows, columns = 1, 1, *shape
        return cls(len(shape), math.prod(leading), rows, columns)


class FlatDraft(NamedTuple):
    """A `Draft` inside a kernel, where each array is a pointer to its row-major values."""

    lr: float
    step: int
    shape: Stack
    size: int  # Never 0.
    values: Any
    params: Any
    summaries: tuple[Any, Any]  # The new ones, in the order of `MatrixRule.summaries`.
    epsilon: float  # Of the values' type, as is the next.
    smallest_normal: float


class MatrixRule(Rule):
    """A rule in NumPy: write `refine` or `solve`, and declare any state in `summaries`.

    An update runs the kernel, then `summarise`, then `refine` or `solve`, then decoupled decay.
    Replay repeats `summarise` and `refine`, so they must give the same bits on any CPU. BLAS and
    LAPACK do not: use them only in `solve`, whose results are recorded with the step.
    """

    elementwise = False
    solves_each_alone: ClassVar[bool] = False  # Its `solve` lets no tensor affect another.

    @property
    def needs_whole_model(self) -> bool:
        may_mix = self._overrides("solve") and not self.solves_each_alone
        return may_mix or super().needs_whole_model

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        """One value of the draft: by default the gradient, after clipping and L2 decay."""
        return g, state

    def summaries(self, shape: Shape) -> dict[str, Shape]:
        """The state of any shape that such a tensor needs, by name. It starts at zero."""
        return {}

    def summarise(self, draft: Draft) -> dict[str, Array]:
        """The summaries after this update, as new arrays."""
        return {}

    def refine(self, draft: Draft) -> None:
        """Overwrites `draft.values` with the delta."""

    @classmethod
    def solve(cls, drafts: Drafts, extras: Mapping[str, Array]) -> float | None:
        """Replaces `refine`, for all of this class's tensors at once. Returns any damping used."""
        return None

    @classmethod
    def solves(cls) -> bool:
        """Whether this class overrides `solve`."""
        return cls._overrides("solve")

    @classmethod
    def uses_numpy(cls) -> bool:
        """Whether every tensor needs a call of `summarise` or `refine`."""
        return cls._overrides("summarise") or cls._overrides("refine")

    @classmethod
    def _overrides(cls, method: str) -> bool:
        return next(base for base in cls.__mro__ if method in vars(base)) is not MatrixRule

    def state_kinds(self) -> dict[str, str]:
        names = [name for rank in range(4) for name in self.summaries((2,) * rank)]
        return super().state_kinds() | dict.fromkeys(names, "summary")


class CompiledMatrixRule(MatrixRule):
    """A matrix rule that spends no Python on a tensor: write `refine_flat` in place of `refine`.

    These two methods are compiled as `update` is, and may also use loops and `kernels/sums.py`.
    A tensor can have two summaries at most.
    """

    def summarise_flat(self, draft: FlatDraft, old: tuple[Any, Any]) -> None:
        """Fills `draft.summaries`."""

    def refine_flat(self, draft: FlatDraft) -> None:
        """Overwrites `draft.values` with the delta. It may use up `draft.summaries` as scratch."""
