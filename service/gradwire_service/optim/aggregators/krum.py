from collections.abc import Iterator
from typing import Literal

import numpy as np
from pydantic import Field

from gradwire.protocol.layout import Array
from gradwire_service.optim.aggregator import BatchAggregator, slabs
from gradwire_service.optim.aggregators import _columns
from gradwire_service.optim.sizes import Sizes

_BYTES_PER_PAIR = 32  # The distances, and the arrays that they are worked out in.


class Krum(BatchAggregator):
    """The gradient that lies closest to its neighbours, or the plain mean of several such.

    With f hostile among n, a gradient's score is the sum of its squared distances to the nearest
    n - f - 2 others. The lowest scores win, and of equal ones the earliest.

    Blanchard et al. 2017, "Machine learning with adversaries: Byzantine tolerant gradient descent".
    """

    name: Literal["krum"] = "krum"
    hostile: int | None = Field(
        None,
        ge=0,
        le=2**31,
        description="How many gradients may be bad. By default, as many as an update can resist.",
    )
    select: int = Field(1, ge=1, le=2**31, description="How many gradients to take the mean of.")

    is_robust = True
    working_copies = 0

    @property
    def fewest_gradients(self) -> int:
        """The paper's n > 2f + 2, and enough honest gradients to select from."""
        hostile = self.hostile or 0
        return max(2 * hostile + 3, hostile + self.select)

    def combine(self, gradients: Array, weights: Array) -> Array:
        count, hostile = len(gradients), self.hostile
        if hostile is None:
            hostile = min((count - 3) // 2, count - self.select)
        distances = _squared_distances(gradients)
        np.fill_diagonal(distances, np.inf)
        distances.sort()
        scores = distances[:, : count - hostile - 2].sum(axis=1)
        selected = scores.argsort(kind="stable")[: self.select]
        combined = np.empty(gradients.shape[1], gradients.dtype)
        for slab in _slabs_of(gradients):
            combined[slab] = _columns.mean(gradients[selected, slab])
        return combined

    def working_bytes(self, sizes: Sizes) -> int:
        return super().working_bytes(sizes) + _BYTES_PER_PAIR * sizes.per_update**2


def _squared_distances(gradients: Array) -> Array:
    """As |a|² + |b|² - 2ab, which BLAS makes fast, and which loses digits far from the origin.

    So the origin is moved to the median. One huge gradient could drag a mean away from the rest.
    """
    products = np.zeros((len(gradients), len(gradients)))
    for slab in _slabs_of(gradients):
        centred = gradients[:, slab].astype(float)
        centred -= _columns.median(gradients[:, slab].copy())
        products += centred @ centred.T
    squares = products.diagonal()
    distances: Array = np.add.outer(squares, squares) - 2 * products
    distances[~np.isfinite(distances)] = np.inf  # Only a float64 gradient can overflow them.
    return distances


def _slabs_of(gradients: Array) -> Iterator[slice]:
    return slabs(gradients.shape[1], len(gradients) * gradients.itemsize)
