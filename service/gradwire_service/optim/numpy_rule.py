"""The base class for rules in plain NumPy, which may keep state of any shape and use BLAS."""

import contextlib
import itertools
from abc import abstractmethod
from typing import ClassVar

from gradwire.protocol.errors import PluginFailed
from gradwire.protocol.layout import Array, Shape
from gradwire_service.optim.matrix_rule import MatrixRule
from gradwire_service.optim.rule import StepInfo

RESERVED_NAMES = ("step", "ema", "ema_age", "ema_mark", "master_weight")
_SAMPLE_SHAPES = [(side,) * rank for rank, side in itertools.product(range(7), (1, 2, 256, 65536))]


class NumpyRule(MatrixRule):
    """A rule that is two methods: `state_shapes` and `delta`.

    Each delta, and each array of state that changed, is recorded with its step. So replay never
    calls `delta`, which may use BLAS, LAPACK or random numbers. The service does the clipping,
    `maximize` and both kinds of weight decay, and refuses a step whose results are not finite.
    """

    reads_params: ClassVar[bool] = True
    """Set it to False if `delta` ignores `w`. Sessions with only shapes can then use the rule."""
    working_copies: ClassVar[int] = 4
    """For the memory limits: how many copies of one tensor and its state `delta` holds at most."""

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        """The arrays to keep for a tensor of this shape, by name. They start at zero."""
        return {}

    @abstractmethod
    def delta(self, g: Array, w: Array, state: dict[str, Array], at: StepInfo) -> Array:
        """What to add to the parameters `w` of one tensor, given its gradient `g`.

        `g` and the arrays in `state` are private copies: change them in place, or put new arrays
        in `state`. `w` is read-only. Keep nothing elsewhere, as a call may be only a trial, and
        calls may overlap. An empty tensor gets no call.
        """

    @property
    def needs_params(self) -> bool:
        return self.reads_params or super().needs_params

    def summaries(self, shape: Shape) -> dict[str, Shape]:
        shapes = self.state_shapes(shape)
        for name, own in shapes.items():
            if not (isinstance(name, str) and name.isidentifier()) or name in RESERVED_NAMES:
                raise PluginFailed(
                    f"{self.name} cannot call its state {name!r}: choose another name."
                )
            if not (isinstance(own, tuple) and all(isinstance(n, int) and n >= 0 for n in own)):
                raise PluginFailed(f"{self.name} needs a tuple of sizes for {name!r}, not {own!r}.")
        return shapes

    def state_kinds(self) -> dict[str, str]:
        """Found by trying many shapes, and each option that is false or 0 switched on.

        Override it if that misses a name, since `RemoteOptimizer` loads only the names listed.
        """
        off = {option: value for option, value in self if value == 0}
        switched_on = [{key: 0.5 if isinstance(v, float) else True} for key, v in off.items()]
        rules = [self, *(self.model_copy(update=option) for option in switched_on)]
        kinds: dict[str, str] = {}
        for rule, shape in itertools.product(rules, _SAMPLE_SHAPES):
            with contextlib.suppress(ValueError, IndexError):  # It may be written for one rank.
                kinds |= dict.fromkeys(rule.state_shapes(shape), "summary")
        return kinds

    @classmethod
    def solves(cls) -> bool:
        return True
