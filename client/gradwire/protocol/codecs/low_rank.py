"""Each matrix as the product of two thin factors of signed bytes, with a scale for each line.

The scales belong to the matrix's rows and columns, and not to the factors' components. So the sum
in the product is of whole numbers, and is exact in whatever order a BLAS adds it.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gradwire.protocol.codecs._base import TensorCodec
from gradwire.protocol.codecs._halves import HALF, upper_halves, widened
from gradwire.protocol.errors import Invalid
from gradwire.protocol.layout import Array, Shape

_MAX_RANK = 1024  # A sum of this many products of two bytes is still exact in float32.
_SMALLEST_SCALE = 2.0**-63  # A product of two is not subnormal, which some threads flush to zero.
_ITERATIONS = 2
_SPARE_DIRECTIONS = 8  # Iterating on a wider subspace finds the leading directions sooner.


@dataclass(frozen=True)
class LowRank(TensorCodec):
    """A tensor's first axis gives the rows of its matrix, and the other axes give the columns."""

    name = "low_rank"
    is_portable = False

    rank: int = 16
    """The number of directions that are kept of each matrix."""

    def __post_init__(self) -> None:
        if not 1 <= self.rank <= _MAX_RANK:
            raise Invalid(f"The rank of low_rank must be from 1 to {_MAX_RANK}, not {self.rank}.")

    def tensor_nbytes(self, shape: Shape) -> int | None:
        if len(shape) < 2:
            return None
        rows, columns = shape[0], math.prod(shape[1:])
        return (rows + columns) * (HALF.itemsize + min(self.rank, rows, columns))

    def encode_tensors(self, tensors: Array, coded: Array) -> None:
        matrices = _as_matrices(tensors).astype(np.float32, copy=False)
        halves, levels = _fields(coded, matrices)
        peaks = np.maximum(
            matrices.max((1, 2), keepdims=True), -matrices.min((1, 2), keepdims=True)
        )
        is_finite = np.isfinite(peaks[:, 0, 0])
        peaks[~np.isfinite(peaks) | (peaks == 0)] = 1
        matrices = matrices / peaks  # Their squares must neither overflow nor vanish.
        matrices[~is_finite] = 0

        lines = np.concatenate(_factors(matrices, levels.shape[2]), axis=1) * np.sqrt(peaks)
        scales = np.maximum(np.abs(lines).max(axis=2) / 127, _SMALLEST_SCALE)
        halves[...] = upper_halves(scales) + 1  # Rounded up, so that no level is past 127.
        levels[...] = np.rint(lines / widened(halves)[..., None])
        halves[~is_finite] = upper_halves(np.array([np.nan], np.float32))

    def decode_tensors(self, coded: Array, tensors: Array) -> None:
        matrices = _as_matrices(tensors)
        rows = matrices.shape[1]
        halves, levels = _fields(coded, matrices)
        scales, lines = widened(halves), levels.astype(np.float32)
        product = matrices if matrices.dtype == np.float32 else np.empty(matrices.shape, np.float32)
        np.matmul(lines[:, :rows], lines[:, rows:].mT, out=product)
        product += 0  # One BLAS gives -0 where another gives 0.
        product *= scales[:, :rows, None]
        np.multiply(product, scales[:, None, rows:], out=matrices)


def _as_matrices(tensors: Array) -> Array:
    return tensors.reshape(*tensors.shape[:2], -1)


def _fields(coded: Array, matrices: Array) -> tuple[Array, Array]:
    """Views of the scale and of the levels of each line: the rows, and then the columns."""
    count, rows, columns = matrices.shape
    border = (rows + columns) * HALF.itemsize
    levels = coded[:, border:].view(np.int8).reshape(count, rows + columns, -1, copy=False)
    return coded[:, :border].view(HALF), levels


def _factors(matrices: Array, rank: int) -> tuple[Array, Array]:
    """`left` and `right`, of `rank` columns each, with `left @ right.T` close to each matrix."""
    if matrices.shape[1] > matrices.shape[2]:
        right, left = _factors(matrices.mT, rank)
        return left, right
    left = _leading_directions(matrices, rank)
    right = matrices.mT @ left
    # Each factor takes the root of a direction's strength, so that weak ones keep some levels.
    roots = np.einsum("mij,mij->mj", right, right)[:, None] ** 0.25
    return left * roots, right / np.where(roots > 0, roots, 1)


def _leading_directions(matrices: Array, rank: int) -> Array:
    """Orthonormal columns close to the first left singular vectors of each wide matrix."""
    rows = matrices.shape[1]
    if rank == rows:
        return np.eye(rows, dtype=np.float32)
    if rank + _SPARE_DIRECTIONS >= rows:
        return _singular_vectors(matrices, rank)
    basis = _first_guess(rows, rank + _SPARE_DIRECTIONS)
    for _ in range(_ITERATIONS):
        basis = np.linalg.qr(matrices @ (matrices.mT @ basis)).Q
    directions: Array = basis @ _singular_vectors(basis.mT @ matrices, rank)
    return directions


def _singular_vectors(matrices: Array, rank: int) -> Array:
    """The first left singular vectors, from the small Gram matrix."""
    return np.linalg.eigh(matrices @ matrices.mT).eigenvectors[..., -rank:]


@lru_cache(maxsize=32)
def _first_guess(rows: int, width: int) -> Array:
    """The same every time, so that a resent step has the same bytes."""
    return np.random.default_rng(0).standard_normal((rows, width), np.float32)


CODEC = LowRank()
