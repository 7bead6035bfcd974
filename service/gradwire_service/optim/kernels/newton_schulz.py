"""Muon's iteration in bfloat16, rounded where torch rounds, for many matrices in one call.

X is the matrix or its transpose, whichever is tall. Each product writes its result in both of the
forms that `bfloat16.py` describes, so the next one can take it on either side with no repacking.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from gradwire_service.optim.kernels import jit
from gradwire_service.optim.kernels.abi import PANEL, TILE_ROWS, Iteration, Pointer
from gradwire_service.optim.kernels.bfloat16 import multiply_tile, narrow, widen
from gradwire_service.optim.kernels.jit import as_halves, inline, shifted, take_number
from gradwire_service.optim.kernels.maths import ONE, ZERO, larger, like
from gradwire_service.optim.kernels.sums import sum_of_squares


class Matrix(NamedTuple):
    """A matrix in both forms, padded with zeros to whole tiles."""

    panels: Pointer
    rows: Pointer
    height: int  # A multiple of TILE_ROWS.
    width: int  # A multiple of PANEL.


def newton_schulz(dtype: np.dtype[Any]) -> jit.Kernel:
    """Threads that call this with the same `taken` share the matrices between them."""

    def kernel(values: Pointer, jobs: Pointer, count: int, taken: Pointer, scratch: Pointer) -> int:
        index = take_number(taken)
        while index < count:
            start, rows, columns, scale, iteration = jobs[index]
            _orthogonalise(shifted(values, start), rows, columns, scale, iteration, scratch)
            index = take_number(taken)
        return 0

    values, words = jit.pointer(numba.from_dtype(dtype)), jit.pointer(numba.uint32)
    return kernel, jit.INT(values, jit.MATRIX_JOBS, jit.INT, jit.INTS, words)


@inline
def _orthogonalise(
    values: Pointer, rows: int, columns: int, scale: float, iteration: Iteration, scratch: Pointer
) -> None:
    short, long, is_tall = min(rows, columns), max(rows, columns), rows > columns
    height, side, width = _padded(long, TILE_ROWS), _padded(short, TILE_ROWS), _padded(short, PANEL)
    large, small = height * width // 2, side * width // 2  # `abi.scratch_words` adds these up.
    x = Matrix(scratch, shifted(scratch, large), height, width)
    spare, squares = shifted(scratch, 2 * large), shifted(scratch, 3 * large)
    gram = Matrix(squares, shifted(squares, small), side, width)
    factor = Matrix(shifted(squares, 2 * small), gram.rows, side, width)
    _clear(squares, 3 * small)

    norm = _round_and_measure(values, rows * columns, iteration.eps)
    if is_tall:
        _clear(x.rows, large)
        _normalise(values, rows, columns, norm, as_halves(x.rows), width)
        _interleave(x, True)
    else:
        _clear(spare, large)
        _normalise(values, rows, columns, norm, as_halves(spare), height)
        _transpose(x, spare, True)
        _interleave(x, False)

    a, b, c = np.float32(iteration.a), np.float32(iteration.b), np.float32(iteration.c)
    for _ in range(iteration.steps):
        _symmetric_product(x, (long + 1) // 2, gram, (ONE, ZERO), gram)
        _symmetric_product(gram, (short + 1) // 2, gram, (c, b), factor)
        _update(x, factor, (short + 1) // 2, a, spare)
        x, spare = Matrix(x.panels, spare, height, width), x.rows

    if not is_tall:
        _transpose(x, x.rows, False)
    halves, stride, multiple = (
        as_halves(x.rows),
        width if is_tall else height,
        like(scale, values[0]),
    )
    for row in range(rows):
        for column in range(columns):
            values[row * columns + column] = widen(halves[row * stride + column]) * multiple


@inline
def _symmetric_product(
    of: Matrix, pairs: int, addend: Matrix, factors: tuple[float, float], result: Matrix
) -> None:
    """result = factors[0] ofᵀ of + factors[1] addend. The blocks above the diagonal are copies."""
    stride = result.width // 2
    for column in range(0, result.width, PANEL):
        right = _in_panels(of, 0, column)
        for row in range(column, result.height, TILE_ROWS):
            left = _in_panels(of, 0, row), 1, PANEL
            rows = shifted(result.rows, row * stride + column // 2), stride
            old, panel = _in_panels(addend, row, column), _in_panels(result, row, column)
            multiply_tile(left, right, pairs, old, factors, panel, rows)
    for column in range(PANEL, result.height):
        mirrored = _in_panels(result, 0, column)
        for pair in range(0, column // PANEL * PANEL // 2, 4):
            for i in range(4):  # Unrolled, as vectorised scatters are slower than plain stores.
                mirrored[(pair + i) * PANEL] = result.rows[column * stride + pair + i]


@inline
def _update(x: Matrix, factor: Matrix, pairs: int, keep: float, new_rows: Pointer) -> None:
    """X = X factor + keep X. Its rows are still being read, so the new ones go elsewhere."""
    stride = x.width // 2
    for column in range(0, x.width, PANEL):
        right = _in_panels(factor, 0, column)
        for row in range(0, x.height, TILE_ROWS):
            left, panel = (shifted(x.rows, row * stride), stride, 1), _in_panels(x, row, column)
            rows = shifted(new_rows, row * stride + column // 2), stride
            multiply_tile(left, right, pairs, panel, (ONE, keep), panel, rows)


@inline
def _round_and_measure(values: Pointer, size: int, eps: float) -> float:
    """Rounds the values in place, and returns what to divide them by."""
    for i in range(size):
        values[i] = widen(narrow(values[i]))
    squares = sum_of_squares(values, 0, size, like(math.inf, values[0]))
    norm: float = widen(narrow(larger(eps, math.sqrt(squares))))
    return norm if norm != ZERO else ONE


@inline
def _normalise(
    values: Pointer, rows: int, columns: int, norm: float, halves: Pointer, stride: int
) -> None:
    for row in range(rows):
        for column in range(columns):
            halves[row * stride + column] = narrow(
                np.float32(values[row * columns + column]) / norm
            )


@inline
def _interleave(x: Matrix, to_panels: bool) -> None:
    """Copies X from its rows to its panels, or back."""
    for column in range(0, x.width, PANEL):
        for row in range(0, x.height, 2):
            words = _in_panels(x, row, column)
            even = shifted(as_halves(x.rows), row * x.width + column)
            odd = shifted(even, x.width)
            for i in range(min(PANEL, x.width - column)):  # A constant would be unrolled instead.
                if to_panels:
                    words[i] = even[i] | odd[i] << 16
                else:
                    even[i], odd[i] = words[i], words[i] >> 16


@inline
def _transpose(x: Matrix, transposed: Pointer, to_panels: bool) -> None:
    """Copies X to its panels from the rows of Xᵀ, or back. A word means the same in both."""
    stride = x.height // 2
    for first in range(0, x.width, PANEL):
        for pair in range(0, stride, TILE_ROWS // 2):
            block = _in_panels(x, 2 * pair, first)
            for column in range(PANEL):
                row = shifted(transposed, (first + column) * stride + pair)
                for i in range(TILE_ROWS // 2):
                    if to_panels:
                        block[i * PANEL + column] = row[i]
                    else:
                        row[i] = block[i * PANEL + column]


@inline
def _in_panels(matrix: Matrix, row: int, column: int) -> Pointer:
    """The word that holds an even row's value."""
    line = column // PANEL * (matrix.height // 2) + row // 2
    return shifted(matrix.panels, line * PANEL + column % PANEL)


@inline
def _clear(words: Pointer, count: int) -> None:
    zero = np.uint32(count >> 62)  # A constant would make this loop a call to memset.
    for i in range(count):
        words[i] = zero


@inline
def _padded(length: int, multiple: int) -> int:
    return length + -length % multiple
