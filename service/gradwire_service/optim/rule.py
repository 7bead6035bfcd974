"""What every update rule has, and the base class for rules that treat each parameter alone.

To add a rule, put a subclass of `NumpyRule`, `ElementwiseRule`, `MatrixRule` or
`CompiledMatrixRule` in its own file under `rules/`. Its fields are its options, and its docstring
(summary, equations, paper) goes into the reference.

`coefficients`, `update` and `advance` are compiled into one loop, which also clips the gradient,
applies weight decay and checks for overflow. They may use arithmetic, `math.sqrt`, the numeric
options on `self` and the functions in `kernels/maths.py`.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from pydantic import Field

from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.fields import Decoupled, Rate, WeightDecay
from gradwire_service.optim.options import Named
from gradwire_service.optim.solver import Solver

Floats = tuple[float, ...]


class Slot(NamedTuple):
    """One piece of a rule's state, named as torch names it."""

    name: str
    fill: float = 0.0  # Its first value.
    used: bool = True  # An unused slot takes no memory and reads as zero.
    is_point: bool = False  # A point in parameter space, which starts at the parameters.


class StepInfo(NamedTuple):
    """What one update of one tensor is given, apart from its values."""

    lr: float
    step: int  # Counts this tensor's updates, from 1.
    sparse: bool
    scalars: Floats  # The tensor's values of `Rule.scalars` before this update.


class Extra(NamedTuple):
    """A float64 array that a step may carry beside its gradient, such as a Hessian."""

    name: str
    shape: Callable[[int], Shape]  # Given the layout's size.
    working_copies: int  # How many copies of it a step holds at most, for the memory limits.
    check: Callable[[Array | None], None]  # Raises `Invalid` if it is missing or unusable.

    def nbytes(self, size: int) -> int:
        return 8 * math.prod(self.shape(size))


class Rule(Named):
    """How gradients become deltas. It holds only options; `Optimizer` holds the state."""

    lr: Rate = 1e-3
    weight_decay: WeightDecay = 0.0
    decoupled_weight_decay: Decoupled = False
    maximize: bool = Field(False, description="Climb the gradient instead of descending it.")

    elementwise: ClassVar[bool]  # Set by the base classes.
    extras: ClassVar[tuple[Extra, ...]] = ()  # What every step must carry, for `MatrixRule.solve`.
    passes: ClassVar[tuple[str, ...]] = ()  # Kernels from `kernels/passes.py` that it calls.
    family: ClassVar[str | None] = None  # A change of rule within a family keeps the state.
    reads_only_signs: ClassVar[bool] = False  # Scaling a gradient changes nothing.
    clipped: ClassVar[bool] = True  # Whether the session's `clip` applies.
    decays_itself: ClassVar[bool] = False  # Decoupled decay is part of `update`.
    scalars: ClassVar[tuple[Slot, ...]] = ()  # State with one float64 per tensor; two at most.
    shared: ClassVar[tuple[Slot, ...]] = ()  # State with one float64 for all its tensors together.
    step_values: ClassVar[Floats] = ()  # Stand-ins for numbers that each update gives the kernel.
    needs_solver: ClassVar[bool] = False  # It has no update of its own, only a `solver`.
    eval_point: ClassVar[Callable[..., Array] | None] = None  # (w, *slots) to `view=eval`'s tensor.

    @property
    def needs_params(self) -> bool:
        """Whether the deltas depend on the parameters, so that the session must have them."""
        return self.weight_decay != 0

    @property
    def needs_whole_model(self) -> bool:
        """Whether one tensor's delta depends on other tensors, so that no shard can make it."""
        return bool(self.extras or self.shared or self.needs_solver)

    @property
    def slots(self) -> tuple[Slot, ...]:
        """State with one value per parameter, in the order that `update` takes.

        `update` can change three, and read a fourth.
        """
        return ()

    @property
    def shared_options(self) -> dict[str, float | None]:
        """The options of its `shared` state, on which all groups that use this rule must agree."""
        return {}

    def parts(self) -> Sequence[tuple["Rule", float]]:
        """The rules among which this one divides its tensors, each with its multiple of `lr`."""
        return [(self, 1.0)]

    def part_for(self, shape: Shape) -> int:
        """The index in `parts` of the rule for such a tensor."""
        return 0

    def check(self, shapes: Mapping[str, Shape]) -> None:
        """Raises `Invalid` if this rule cannot serve such a layout."""

    def solver(self) -> Solver | None:
        """What names the next point in place of `update`, when steps carry their loss."""
        return None

    def state_kinds(self) -> dict[str, str]:
        """Each name under which this rule can keep state: "elementwise", "scalar" or "summary"."""
        kinds = {slot.name: "elementwise" for part, _ in self.parts() for slot in part.slots}
        scalars = [slot for part, _ in self.parts() for slot in (*part.scalars, *part.shared)]
        return kinds | {slot.name: "scalar" for slot in scalars}

    def coefficients(self, at: StepInfo) -> Floats:
        """Whatever is the same across a tensor: worked out in float64, then given to `update`."""
        return ()

    @staticmethod
    @abstractmethod
    def update(coefficients: Floats, g: float, w: float, state: Floats) -> tuple[float, Floats]:
        """One parameter's delta and new slots. A literal would widen float32: use ZERO or ONE."""

    def advance(self, at: StepInfo) -> Floats:
        """The scalars after this update."""
        return at.scalars


class ElementwiseRule(Rule):
    """A rule that is only a kernel: write `slots`, `coefficients` and `update`, as Lion does.

    It takes sparse rows, can be previewed a range at a time, and gives the same bits on any CPU.
    """

    elementwise = True
