"""What an aggregator is: it makes one gradient of all those that go into an update.

To add one, subclass `RunningAggregator` or `BatchAggregator` in a new file under `aggregators/`.
"""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import SerializerFunctionWrapHandler, model_serializer

from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array
from gradwire_service.optim.options import Named
from gradwire_service.optim.sizes import Sizes

_BYTES_PER_HELD_GRADIENT = 1024  # Its objects in memory, and its entries in a snapshot.
_SLAB_BYTES = 1 << 20  # So much of a matrix stays in cache while it is worked on.
_SCRATCH_SLABS = 6


class Aggregator(Named):
    """A choice for the setting `reduce`. Its fields are its options."""

    is_robust: ClassVar[bool] = False
    """Whether it resists bad workers. If so, a round's own `lr` and options need a majority."""

    @property
    def fewest_gradients(self) -> int:
        """An update with fewer gradients than this, of a weight above 0, is dropped."""
        return 1

    def check(self, sizes: Sizes) -> None:
        """Refuse settings under which it could never make an update."""
        if sizes.per_update < self.fewest_gradients:
            raise Invalid(
                f"reduce: with these options, {self.name} needs {self.fewest_gradients} gradients "
                f"in an update, and this session's have at most {sizes.per_update}. Raise "
                "accumulate, or workers.count in sync mode."
            )

    @abstractmethod
    def held_bytes(self, sizes: Sizes) -> int:
        """What it keeps between steps, and so in snapshots."""

    def working_bytes(self, sizes: Sizes) -> int:
        """What it takes besides, while it makes an update's gradient."""
        return 0

    @model_serializer(mode="wrap")
    def _as_bare_name(self, dump: SerializerFunctionWrapHandler) -> Any:
        """One that has no options is stored and shown as its name, as in "reduce": "mean"."""
        return dump(self) if len(type(self).model_fields) > 1 else self.name


class RunningAggregator(Aggregator):
    """Needs only the weighted sum, so `accumulate` holds one gradient's worth of memory."""

    @abstractmethod
    def divisor(self, total_weight: float) -> float:
        """What the weighted sum is divided by. `total_weight` is above 0."""

    def held_bytes(self, sizes: Sizes) -> int:
        return sizes.gradient if sizes.rounds > 1 else 0


class BatchAggregator(Aggregator):
    """Needs all the gradients at once, so the session holds each one until the update."""

    working_copies: ClassVar[int] = 5
    """The memory that `combine` takes at most, as a multiple of its matrix."""
    is_columnwise: ClassVar[bool] = False
    """Whether each value of the result follows from its column alone.

    If so, `combine` is called for one slab of columns at a time, which is much faster.
    """

    @abstractmethod
    def combine(self, gradients: Array, weights: Array) -> Array:
        """One flat gradient, from a matrix with a row for each. It may overwrite the matrix.

        There are at least `fewest_gradients` rows, all values are finite, and all weights are above
        0. The result is stored with the step, so it need not have the same bits on every CPU.
        """

    def held_bytes(self, sizes: Sizes) -> int:
        each = sizes.gradient + sizes.coded + _BYTES_PER_HELD_GRADIENT
        return (sizes.rounds - 1) * sizes.per_round * each

    def working_bytes(self, sizes: Sizes) -> int:
        """The matrix, its working copies, a result in float64, and some scratch."""
        matrix = sizes.per_update * sizes.model
        scratch = _SCRATCH_SLABS * min(matrix, _SLAB_BYTES)
        scratch += sizes.per_update * _BYTES_PER_HELD_GRADIENT
        return matrix * (1 + self.working_copies) + 3 * sizes.model + scratch


def slabs(columns: int, column_bytes: int) -> Iterator[slice]:
    """Stretches of a matrix's columns, each small enough to stay in cache."""
    width = max(1, _SLAB_BYTES // column_bytes)
    return (slice(start, start + width) for start in range(0, columns, width))
