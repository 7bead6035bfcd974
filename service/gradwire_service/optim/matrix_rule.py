"""The base class for rules that work on whole tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.rule import Floats, Rule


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


class MatrixRule(Rule):
    """A rule in NumPy: write `refine` or `solve`, and declare any state in `summaries`.

    An update runs the kernel, then `summarise`, then `refine` or `solve`, then decoupled decay.
    Replay repeats `summarise` and `refine`, so they must give the same bits on any CPU. BLAS and
    LAPACK do not: use them only in `solve`, whose results are recorded with the step.
    """

    elementwise = False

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
    def solve(cls, drafts: Sequence[Draft], extras: Mapping[str, Array]) -> float | None:
        """Replaces `refine`, for all of this class's tensors at once. Returns any damping used."""
        return None

    @classmethod
    def solves(cls) -> bool:
        """Whether this class overrides `solve`."""
        return next(base for base in cls.__mro__ if "solve" in vars(base)) is not MatrixRule

    def state_kinds(self) -> dict[str, str]:
        names = [name for rank in range(4) for name in self.summaries((2,) * rank)]
        return super().state_kinds() | dict.fromkeys(names, "summary")
