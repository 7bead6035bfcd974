"""Stored journals are replayed through this arithmetic, so the order of each sum is fixed."""

import math
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from gradwire.protocol.layout import Shape
from gradwire_service.optim.fields import Decoupled, Rate
from gradwire_service.optim.kernels.maths import ZERO, at_least, helper, larger, lerp, like, power
from gradwire_service.optim.kernels.sums import Values, pairwise_sum, rms
from gradwire_service.optim.matrix_rule import CompiledMatrixRule, FlatDraft, Stack

_NonNegative = Annotated[float, Field(ge=0)]

_SHORT_ROW = 8


class Adafactor(CompiledMatrixRule):
    """RMSProp that keeps only a row and a column of squares for each matrix.

        v = the average of g², with weight t ^ beta2_decay; for a matrix, row column / mean(row)
        u = g / max(√v, eps[0])
        delta = -min(lr, 1 / √t) max(eps[1], rms(w)) u / max(1, rms(u) / d)

    Shazeer and Stern 2018, "Adafactor: adaptive learning rates with sublinear memory cost".
    """

    name: Literal["adafactor"] = "adafactor"
    lr: Rate = 1e-2
    decoupled_weight_decay: Decoupled = True
    beta2_decay: float = Field(-0.8, le=0, description="How fast v stops forgetting.")
    eps: tuple[_NonNegative | None, _NonNegative] = Field(
        (None, 1e-3), description="The least √v (null: the dtype's epsilon), and the least rms(w)."
    )
    d: float = Field(1.0, ge=1, description="The largest rms of u.")

    needs_params: ClassVar = True

    def summaries(self, shape: Shape) -> dict[str, Shape]:
        if len(shape) < 2:
            return {"variance": shape}
        return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}

    def summarise_flat(self, draft: FlatDraft, old: tuple[Any, Any]) -> None:
        g, (first, second), (rank, matrices, rows, columns) = (
            draft.values,
            draft.summaries,
            draft.shape,
        )
        weight = like(power(1 / draft.step, -self.beta2_decay), g[0])
        if rank < 2:
            for i in range(draft.size):
                first[i] = lerp(old[0][i], g[i] * g[i], weight)
            return
        # The commonest convolutions get loops of a known length, which the compiler unrolls.
        if rows == columns == 3:
            _sum_squares(g, Stack(rank, matrices, 3, 3), first, second)
        elif rows == columns == 1:
            _sum_squares(g, Stack(rank, matrices, 1, 1), first, second)
        elif columns == 1:
            _sum_squares(g, Stack(rank, matrices, rows, 1), first, second)
        else:
            _sum_squares(g, draft.shape, first, second)
        for i in range(matrices * rows):
            first[i] = lerp(old[0][i], first[i] / like(columns, weight), weight)
        for i in range(matrices * columns):
            second[i] = lerp(old[1][i], second[i] / like(rows, weight), weight)

    def refine_flat(self, draft: FlatDraft) -> None:
        u, (first, second), (rank, matrices, rows, columns) = (
            draft.values,
            draft.summaries,
            draft.shape,
        )
        least, least_rms = self.eps
        least = draft.epsilon if least is None or math.isnan(least) else least
        eps = like(larger(least, draft.smallest_normal), u[0])  # So that 0 / 0 is 0.
        if rank < 2:
            for i in range(draft.size):
                u[i] /= at_least(math.sqrt(first[i]), eps)
        elif rows == columns == 3:
            _divide_by_roots(u, Stack(rank, matrices, 3, 3), first, second, eps)
        elif rows == columns == 1:
            _divide_by_roots(u, Stack(rank, matrices, 1, 1), first, second, eps)
        elif columns == 1:
            _divide_by_roots(u, Stack(rank, matrices, rows, 1), first, second, eps)
        else:
            _divide_by_roots(u, draft.shape, first, second, eps)
        size = min(draft.lr, 1 / math.sqrt(draft.step)) * larger(
            rms(draft.params, draft.size), least_rms
        )
        scale = like(-size / larger(rms(u, draft.size) / self.d, 1.0), eps)
        for i in range(draft.size):
            u[i] *= scale


@helper
def _has_short_rows(shape: Stack) -> bool:
    """Such a tensor is summed in the order that NumPy takes when its stack is the inner axis."""
    return shape.rank > 2 and shape.columns < _SHORT_ROW


@helper
def _sum_squares(g: Values, shape: Stack, of_rows: Values, of_columns: Values) -> None:
    _, matrices, rows, columns = shape
    if matrices == 1 and (columns == 1 or _has_short_rows(shape)):
        for column in range(columns):
            of_columns[column] = pairwise_sum(g, column, rows, columns, True)
    else:
        for matrix in range(matrices):
            start, first = matrix * rows * columns, matrix * columns
            for column in range(columns):
                of_columns[first + column] = g[start + column] * g[start + column]
            for row in range(1, rows):
                for column in range(columns):
                    x = g[start + row * columns + column]
                    of_columns[first + column] += x * x
    for row in range(matrices * rows):
        of_rows[row] = pairwise_sum(g, row * columns, columns, 1, True)


@helper
def _divide_by_roots(
    u: Values, shape: Stack, of_rows: Values, of_columns: Values, eps: float
) -> None:
    """Divides by √(row column / mean(row)), and leaves those roots in place of the summaries."""
    _, matrices, rows, columns = shape
    in_turn = matrices > 1 and _has_short_rows(shape)
    for matrix in range(matrices):
        first, total = matrix * rows, like(ZERO, eps)
        if in_turn or rows < _SHORT_ROW:  # So few are added in turn by either order.
            for row in range(rows):
                total += of_rows[first + row]
        else:
            total = pairwise_sum(of_rows, first, rows, 1, False)
        mean = at_least(total / like(rows, eps), eps)
        for row in range(rows):
            of_rows[first + row] /= mean
    for row in range(matrices * rows):
        of_rows[row] = math.sqrt(of_rows[row])
    for column in range(matrices * columns):
        of_columns[column] = math.sqrt(of_columns[column])
    for matrix in range(matrices):
        for row in range(rows):
            line = matrix * rows + row
            root = of_rows[line]
            for column in range(columns):
                divisor = at_least(root * of_columns[matrix * columns + column], eps)
                u[line * columns + column] /= divisor
