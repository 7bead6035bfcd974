"""What an update rule is. To add one, subclass `Rule` in a file under `rules/`.

`coefficients`, `update` and `advance` are compiled into one pass over flat buffers (see
`kernels/sweep.py`, which also clips, decays and checks). They may use arithmetic, the numeric
options on `self` and the functions in `kernels/maths.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field

from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.options import Named

Floats = tuple[float, ...]
Update = tuple[float, Floats]

Rate = Annotated[float, Field(ge=0, description="Learning rate.")]
WeightDecay = Annotated[float, Field(ge=0, description="Strength of the pull towards zero.")]
Decoupled = Annotated[
    bool, Field(description="Put -lr wd w in the delta, instead of adding wd w to the gradient.")
]
Beta = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[
    tuple[Beta, Beta], Field(description="Decay of the averages of the gradient and its square.")
]
Eps = Annotated[float, Field(ge=0, description="Added to the denominator.")]
MomentumFactor = Annotated[float, Field(ge=0, description="Share of momentum kept per step.")]
InitialSquares = Annotated[float, Field(ge=0, le=1e30, description="Where the squares start.")]


class Slot(NamedTuple):
    """One piece of a rule's state, named as torch names it."""

    name: str
    fill: float = 0.0
    used: bool = True  # An unused slot takes no memory and reads as zero.
    is_point: bool = False  # A point in parameter space, which starts at the parameters.


class Tick(NamedTuple):
    """What one update of one tensor is given, apart from its values."""

    lr: float
    step: int  # Counts this tensor's updates, from 1.
    sparse: bool
    scalars: Floats


class Draft(NamedTuple):
    """A whole tensor's results from `update`, for `refine` or `solve` to turn into its delta."""

    rule: Rule
    lr: float
    step: int
    values: Array  # Changed in place.
    params: Array
    summaries: dict[str, Array]
    offset: int


class Extra(NamedTuple):
    """A float64 array that a step may carry beside its gradient, such as a Hessian."""

    name: str
    shape: Callable[[int], Shape]  # Given the layout's size.
    working_copies: int  # How many copies of it a step holds at most, for the memory limits.
    check: Callable[[Array | None], None]  # Raises `Invalid` if it is missing or unusable.

    def nbytes(self, size: int) -> int:
        return 8 * math.prod(self.shape(size))


class Rule(Named):
    """How gradients become deltas."""

    lr: Rate = 1e-3
    weight_decay: WeightDecay = 0.0
    decoupled_weight_decay: Decoupled = False
    maximize: bool = Field(False, description="Climb the gradient instead of descending it.")

    elementwise: ClassVar[bool] = True  # Otherwise `update` gives a draft, for `refine` or `solve`.
    solved: ClassVar[bool] = False  # Uses `solve`, whose bits may differ from CPU to CPU.
    extras: ClassVar[tuple[Extra, ...]] = ()  # The arrays that every step must carry.
    reads_only_signs: ClassVar[bool] = False  # Scaling a gradient changes nothing.
    clipped: ClassVar[bool] = True
    decays_itself: ClassVar[bool] = False  # Decoupled decay is part of `update`.
    scalars: ClassVar[tuple[Slot, ...]] = ()  # State with one float64 per tensor; two at most.
    eval_point: ClassVar[Callable[..., Array] | None] = None

    @property
    def needs_params(self) -> bool:
        return self.weight_decay != 0

    @property
    def family(self) -> str:
        """Within a family, slots of one name mean the same and survive a change of rule."""
        return self.name

    @property
    def slots(self) -> tuple[Slot, ...]:
        """State with one value per parameter, in the order that `update` takes; three at most."""
        return ()

    def summaries(self, shape: Shape) -> dict[str, Shape]:
        """The shapes of the state that `summarise` keeps for such a tensor."""
        return {}

    def parts(self) -> Sequence[tuple[Rule, float]]:
        """The rules that do this one's work, each with its multiple of the rate."""
        return [(self, 1.0)]

    def part_for(self, shape: Shape) -> int:
        return 0

    def check(self, shapes: Mapping[str, Shape]) -> None:
        """Raises `Invalid` if this rule cannot serve such a layout."""

    def state_kinds(self) -> dict[str, str]:
        """Each name under which this rule can keep state: "elementwise", "scalar" or "summary"."""
        kinds: dict[str, str] = {}
        for part, _ in self.parts():
            kinds |= {slot.name: "elementwise" for slot in part.slots}
            kinds |= {slot.name: "scalar" for slot in part.scalars}
            for rank in range(4):  # Summaries depend on the tensor's shape.
                kinds |= dict.fromkeys(part.summaries((2,) * rank), "summary")
        return kinds

    def coefficients(self, at: Tick) -> Floats:
        """Whatever is the same across a tensor: worked out in float64, then given to `update`."""
        return ()

    @staticmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> Update:
        """One parameter's delta and new state. A literal here would widen float32: use ZERO."""
        return g, state

    def advance(self, at: Tick) -> Floats:
        """The scalars after this update."""
        return at.scalars

    def summarise(self, draft: Draft) -> dict[str, Array]:
        """The summaries after this update, to the same bits on any CPU."""
        return {}

    def refine(self, draft: Draft, summaries: dict[str, Array]) -> None:
        """Turns the draft into the delta, given the new summaries; likewise on any CPU."""

    @classmethod
    def solve(cls, drafts: Sequence[Draft], extras: Mapping[str, Array]) -> float | None:
        """Turns the drafts of all this class's tensors into deltas. Returns any damping used."""
        return None
